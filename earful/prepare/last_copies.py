"""Cuts whose source is gone or has changed, so that our copy is all that is left of their audio."""

import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path

from earful.audio.members import file_of
from earful.data.manifest import Cut, find_manifests
from earful.errors import some_of
from earful.io import atomic
from earful.io.identity import digest_of, file_digest
from earful.io.ownership import EARLIER
from earful.prepare.auditor import Finding
from earful.prepare.copies import copy_name, own_copy
from earful.prepare.corpus import Utterance
from earful.prepare.lhotse_cuts import utterance_of
from earful.prepare.manifests import SUBSET_HOURS
from earful.prepare.naming import Piece
from earful.prepare.originals import Original, Originals
from earful.prepare.summary import Notes

logger = logging.getLogger(__name__)

KEPT = "it is gone or unreadable, so its cuts are read from the last copy"


@dataclass
class LastCopies:
    utterances: list[Utterance] = field(default_factory=list)  # Whose source is gone. They name the copy.
    checksums: dict[str, str] = field(default_factory=dict)  # By a copy's address, those of the manifests.
    originals: dict[str, Original] = field(default_factory=dict)  # Likewise.
    changed: set[str] = field(default_factory=set)  # The sources that have other audio than their copies.

    def notes(self) -> list[tuple[str, str]]:
        notes = ((original.path, f"{KEPT} ({file_of(copy)})") for copy, original in self.originals.items())
        return list(dict.fromkeys(notes))


def find_last_copies(
    before: Mapping[str, list[Cut]],
    findings: list[Finding],
    damaged: Collection[str],
    originals: Originals,
    root: Path,
) -> LastCopies:
    """`before` has the cuts that are to be replaced, by split. `damaged` are files that cannot be listed."""
    read = [(found.utterance, found.facts) for found in findings if found.facts]
    unreadable = [found.utterance for found in findings if not found.facts]
    checksums, known = {facts.checksum for _, facts in read}, {c.checksum for c in chain(*before.values())}
    paths = {path for utterance, facts in read for path in (utterance.path, facts.path)}
    new_ids = {(each.split, each.id) for each, facts in read if facts.checksum not in known}
    failing = {*damaged, *(each.path for each in unreadable)}
    texts = {each.id: each.text for each in unreadable if each.text is not None}  # A list may be corrected.

    last = LastCopies()
    for split, cuts in before.items():
        for cut in cuts if split not in SUBSET_HOURS else ():
            if cut.checksum in checksums or not (copy := own_copy(cut.path, root)) or copy in paths:
                continue
            original = originals.of.get(copy_name(copy)) or Original(cut.id, None, cut.checksum)
            fails = original.path in failing or file_of(original.path) in failing
            if original.path in paths or not new_ids.isdisjoint([(split, cut.id), (split, cut.recording)]):
                last.changed.add(original.path)
            elif original.path.endswith("|") and not fails:
                last.changed.add(original.path)  # Nothing tells whether the command would still work.
            elif fails or not originals.is_intact(original):
                utterance = utterance_of(cut, copy, split)
                if utterance.text is not None:
                    utterance = replace(utterance, text=texts.get(cut.id, utterance.text))
                last.utterances.append(utterance)
                last.checksums[copy], last.originals[copy] = cut.checksum, original
    return last


def keep_namesakes_ids(pieces: list[Piece], before: Mapping[str, list[Cut]], last: LastCopies) -> list[Piece]:
    """Files that share a stem have their paths as ids. That stays so while the cuts of one are kept."""
    stems = {Path(original.path).stem for original in last.originals.values()}
    cuts = {
        (Path(cut.recording).stem, cut.checksum, cut.start, cut.samples): cut
        for cut in chain(*before.values())
        if stems and cut.id.startswith(cut.recording) and Path(cut.recording).stem in stems
    }

    def named(piece: Piece) -> Piece:
        cut = cuts.get((piece.recording, piece.facts.checksum, piece.start, piece.samples))
        if cut and piece.id.startswith(piece.recording):
            return replace(
                piece, id=cut.recording + piece.id.removeprefix(piece.recording), recording=cut.recording
            )
        return piece

    return list(map(named, pieces))


def set_aside(folder: Path, reason: str) -> None:
    """Keep the manifests as they are, for the runs that began with them. The copies that they name stay."""
    manifests = find_manifests(folder)
    earlier = folder / EARLIER / digest_of(map(file_digest, manifests))
    earlier.mkdir(parents=True, exist_ok=True)
    for manifest in manifests:
        atomic.link(manifest, earlier / manifest.name)
    logger.warning(
        f"{reason} The former manifests are kept, with their copies: a run that began with them resumes "
        f"with --manifest-dir {earlier}. To give them up, delete that folder and prepare again."
    )


def name_missing_sources(repaired: Notes, folder: Path) -> None:
    if missing := sorted({file_of(path) for path, reason in repaired if reason.startswith(KEPT)}):
        logger.warning(
            f"Audio is gone or cannot be read, and its cuts are kept from our copies: {some_of(missing)}. "
            f"To drop those cuts, delete the copies that {folder / 'repaired.tsv'} names, and prepare again."
        )
