"""What `earful prepare` reports: durations, repairs and rejections, and whether enough is usable."""

import csv
import logging
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from earful.audio.members import member_at
from earful.batch import SAMPLE_RATE
from earful.data.cuts import describe_duration, read_cuts
from earful.data.manifest import find_manifests
from earful.errors import UserError, some_of
from earful.io.ownership import OwnFiles
from earful.migrations.ownership import is_notes_table
from earful.prepare.audit import AuditResult
from earful.prepare.naming import Piece
from earful.text.rule import TextRule
from earful.text.survey import survey

logger = logging.getLogger(__name__)

Notes = Sequence[Sequence[str]]  # (path, reason). A reason's details follow it in brackets.


def rejections(results: list[AuditResult]) -> list[tuple[str, str]]:
    return [_note(result, result.verdict.rejection) for result in results if result.verdict.rejection]


def repairs(results: list[AuditResult]) -> list[tuple[str, str]]:
    return [_note(result, repair) for result in results for repair in result.verdict.repairs]


def _note(result: AuditResult, reason: str) -> tuple[str, str]:
    utterance = result.utterance
    if utterance.span:
        reason += f" (segment {utterance.id})"
    elif member_at(utterance.path):
        reason += f" (clip {utterance.id})"
    return utterance.path, reason


def counts_by_reason(notes: Notes) -> str:
    counts = Counter(reason.partition(" (")[0] for _, reason in notes)
    return "".join(f"\n{count:>9,}  {reason}" for reason, count in counts.most_common())


def describe_split(manifest: Path, pieces: list[Piece]) -> None:
    seconds = np.array([piece.samples for piece in pieces]) / SAMPLE_RATE
    duration = describe_duration(seconds.sum())
    if seconds.sum() < 3600:
        duration += f" ({seconds.sum() / 3600:.2f} h)"
    speakers = len({piece.utterance.speaker for piece in pieces} - {None})
    line = f"{manifest}: {len(pieces):,} cuts, {duration}, {speakers or 'unknown'} speakers"
    untranscribed = sum(not piece.text for piece in pieces)
    if untranscribed == len(pieces):
        line += ", no transcripts (for pretraining only)"
    elif untranscribed:
        line += f", {untranscribed:,} without a transcript (for pretraining only)"
    shortest, low, median, high, longest = np.quantile(seconds, [0, 0.05, 0.5, 0.95, 1])
    logger.info(
        f"{line}.\n  Durations: {shortest:.1f} to {longest:.1f} s; median {median:.1f} s; "
        f"90% within {low:.1f} to {high:.1f} s."
    )


def describe_text(texts: list[str]) -> None:
    if texts:
        survey(texts, TextRule.for_texts(texts))


def describe_notes(folder: Path, repaired: Notes, rejected: Notes) -> None:
    for title, notes in (("Repaired", repaired), ("Rejected", rejected)):
        where = f", listed in {folder / title.lower()}.tsv" if notes else ""
        logger.info(f"{title}: {len(notes):,}{where}{counts_by_reason(notes)}")
    if rejected:
        logger.warning("%d entries are left out. %s says why.", len(rejected), folder / "rejected.tsv")


def review_folder(folder: Path, corpora: Collection[str]) -> None:
    """Training reads all of a folder's manifests, whoever wrote them and when."""
    train = find_manifests(folder, "train")
    if others := [path.name for path in train if path.name.partition("_cuts_")[0] not in corpora]:
        logger.info("Training will also read %s, which are in the same folder.", some_of(others))
    for name in others:
        with suppress(UserError):
            if gone := read_cuts([folder / name]).missing_audio():
                logger.warning(
                    "The audio of %s is gone, such as %s. Prepare it again, or delete it.", name, gone
                )


def own_files(manifest_dir: Path) -> OwnFiles:
    return OwnFiles(manifest_dir, "--manifest-dir", unlisted=is_notes_table)


def write_notes(path: Path, notes: Iterable[Sequence[str]]) -> None:
    """No cell begins with text of the user's, so a spreadsheet takes none for a formula."""
    with (
        own_files(path.parent).replacing([path.name]) as scratch,
        scratch[path.name].open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        table = csv.writer(file, delimiter="\t", lineterminator="\n")
        table.writerow(["path", "reason"])
        table.writerows([cell.replace("\r", "\\r") for cell in note] for note in notes)
