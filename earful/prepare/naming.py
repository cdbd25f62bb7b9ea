"""From the audit's findings to pieces with ids. Labels and runs depend on the ids, so a move changes none."""

import re
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from earful.audio.inspection import AudioFacts
from earful.audio.members import file_of
from earful.data.manifest import Cut
from earful.io.identity import digest_of
from earful.prepare.audit import AuditResult
from earful.prepare.corpus import Utterance

_UNPRINTABLE = re.compile("[\0-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")
_SUFFIX = re.compile("-[0-9a-f]{8}$")


@dataclass(frozen=True, slots=True)
class Piece:
    id: str
    recording: str
    utterance: Utterance
    facts: AudioFacts
    start: int
    samples: int
    text: str | None

    @property
    def audio(self) -> tuple[str, int, int]:
        return self.facts.path, self.start, self.samples

    @property
    def origin(self) -> tuple[str, int, int, int]:
        return self.utterance.path, self.utterance.channel, self.start, self.samples

    def has_audio_of(self, cut: Cut) -> bool:
        """As far as a manifest tells: older ones have no checksums."""
        return (cut.start, cut.samples) == self.audio[1:] and cut.checksum in ("", self.facts.checksum)


def with_checksums(findings: Iterable[AuditResult], checksums: Mapping[str, str]) -> list[AuditResult]:
    """A copy is known by the checksum of its original, like the cuts that labels and runs began with."""
    return [
        replace(found, facts=replace(found.facts, checksum=checksum))
        if found.facts and (checksum := checksums.get(found.utterance.path))
        else found
        for found in findings
    ]


def pieces_of(findings: Iterable[AuditResult]) -> list[Piece]:
    return [
        Piece(
            _UNPRINTABLE.sub("_", found.utterance.id) + f"-{number:04}" * (len(found.verdict.pieces) > 1),
            _UNPRINTABLE.sub("_", found.utterance.recording or found.utterance.id),
            found.utterance,
            found.facts,
            start,
            end - start,
            found.utterance.text if found.verdict.keeps_text and len(found.verdict.pieces) == 1 else None,
        )
        for found in findings
        if found.facts
        for number, (start, end) in enumerate(found.verdict.pieces)
    ]


def match_earlier_cuts(pieces: list[Piece], before: Mapping[str, list[Cut]]) -> dict[int, Cut]:
    """By a piece's place in the list, the cut that it was, wherever its file lay. `before` is by split."""
    cuts: dict[tuple[str, str, int, int, str], deque[Cut]] = defaultdict(deque)
    for split, listed in before.items():
        for cut in listed:
            for name in {cut.id, _SUFFIX.sub("", cut.id)}:
                cuts[split, name.rpartition("/")[2], cut.start, cut.samples, cut.checksum].append(cut)
    found, taken = {}, set()
    for place, piece in enumerate(pieces):
        for checksum in (piece.facts.checksum, ""):
            key = piece.utterance.split, piece.id.rpartition("/")[2], piece.start, piece.samples, checksum
            while place not in found and (queue := cuts.get(key)):
                if (key[0], (cut := queue.popleft()).id) not in taken:
                    found[place] = cut
                    taken.add((key[0], cut.id))
    return found


def assign_ids(
    pieces: list[Piece], before: Mapping[str, list[Cut]], others: Mapping[str, Cut]
) -> dict[str, list[Piece]]:
    """Labels are stored by id, so each is made distinct, also from the `others` in the manifest folder."""
    kept = {}  # By origin, the cuts whose ids held their place, or were made distinct.
    for place, cut in match_earlier_cuts(pieces, before).items():
        piece = pieces[place]
        bare = _SUFFIX.sub("", cut.id)
        if bare == piece.id != cut.id or _was_absolute(cut.id, piece.id) or _was_absolute(bare, piece.id):
            kept[piece.id, piece.origin] = cut.id
        if _was_absolute(cut.recording, piece.recording):
            pieces[place] = replace(piece, recording=cut.recording)
    meanings = Counter(id for id, _ in {(piece.id, piece.origin) for piece in pieces})
    owners = {id: origin for (_, origin), id in kept.items()}
    splits: dict[str, dict[str, Piece]] = {}
    for piece in pieces:
        id = kept.get((piece.id, piece.origin), piece.id)
        clashes, attempt = id == piece.id and meanings[id] > 1, 0
        while (
            clashes
            or _is_anothers(others.get(id), piece)
            or owners.setdefault(id, piece.origin) != piece.origin
        ):
            id = f"{piece.id}-{digest_of([piece.facts.checksum, piece.origin[1:], attempt])[:8]}"
            clashes, attempt = False, attempt + 1
        by_id = splits.setdefault(piece.utterance.split, {})
        if id not in by_id or (not by_id[id].text and piece.text is not None):
            by_id[id] = piece if id == piece.id else replace(piece, id=id)
    return {split: list(by_id.values()) for split, by_id in splits.items()}


def _was_absolute(then: str, now: str) -> bool:
    """Commit e242c7c put the whole path of some files into their ids."""
    return then.startswith("/") and then.endswith(f"/{now}")


def _is_anothers(cut: Cut | None, piece: Piece) -> bool:
    """A cut whose file is gone may be this one, in a manifest that has yet to follow a move."""
    if cut is None or (cut.path, cut.start, cut.samples) == piece.audio:
        return False
    return not piece.has_audio_of(cut) or Path(file_of(cut.path)).exists()
