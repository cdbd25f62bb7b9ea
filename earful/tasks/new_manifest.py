"""What `align --segment` and `transcribe --cuts` share: a recogniser's pass gives a new manifest."""

import logging
import shlex
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from earful.audio.members import file_of
from earful.batch import SAMPLE_RATE
from earful.data.manifest import (
    AUTOMATIC_KEY,
    CHECKSUM_KEY,
    Cut,
    Transcribed,
    find_manifests,
    parse_cut,
    read_manifest,
)
from earful.data.splits import without_sample
from earful.data.supervisions import Fields, cuts_of_supervisions, has_sides
from earful.experiment.checkpoint import Checkpoint, weights_identity
from earful.io import locks
from earful.io.identity import digest_of, stamp
from earful.io.journal import Journal
from earful.runtime.console import with_progress

logger = logging.getLogger(__name__)


def identity_of(checkpoint: Checkpoint) -> str:
    """Of a recogniser, wherever it lies."""
    return digest_of([weights_identity(checkpoint["model"].values()), checkpoint["data"].get("vocabulary")])


def once_each(
    verb: str,
    cuts: Sequence[Cut],
    work: Callable[[list[Cut]], Iterable[Any]],
    settings: object,
    written: Path,
) -> dict[Cut, Any]:
    """The results of `work`, which JSON must hold. A journal beside `written` keeps each for the next run.

    `settings` are all that a result depends on, besides its cut.
    """
    keys = {digest_of([settings, *_identity_of_cut(cut)]): cut for cut in cuts}
    journal = Journal(written.with_name(f".{written.name}.journal"))
    with locks.exclusive(written.with_name(f".{written.name}.lock"), "command", "the name of the output"):
        results = journal.finished(keys)
        if results:
            logger.info(f"{len(results):,} of {len(keys):,} cuts are known from the last run.")
        todo = [key for key in keys if key not in results]
        outcomes = with_progress(work([keys[key] for key in todo]), verb, len(todo), "cuts")
        with journal.recording() as record:
            for key, result in zip(todo, outcomes, strict=True):
                record(key, result)
                results[key] = result
    return {cut: results[key] for key, cut in keys.items()}


def _identity_of_cut(cut: Cut) -> tuple[object, ...]:
    """With a checksum, it outlasts a move."""
    return cut._replace(path="") if cut.checksum else (*cut, stamp(file_of(cut.path)))


def cuts_with_fields(manifest: Path) -> Iterator[tuple[Cut, Fields]]:
    """Each cut, with the line of a manifest that stands for it alone."""
    for line in read_manifest(manifest, dict):
        for fields in (
            cuts_of_supervisions(line) if line["type"] == "MultiCut" and has_sides(line) else [line]
        ):
            yield parse_cut(fields), fields


def lhotse_cut(clip: Cut, whole: Fields, **custom: object) -> Fields:
    """`custom` is for the supervision. Features, labels and other fields of the whole may not fit."""
    shared = {"id": clip.id, "duration": clip.samples / SAMPLE_RATE, "channel": whole["channel"]}
    said: Fields = {"text": clip.text, "speaker": clip.speaker or None, "language": clip.language or None}
    if clip.transcript == Transcribed.AUTOMATIC:
        custom[AUTOMATIC_KEY] = True
    if custom:
        said["custom"] = custom
    return shared | {
        "start": clip.start / SAMPLE_RATE,
        "supervisions": [shared | {"recording_id": clip.recording, "start": 0} | said],
        "recording": whole["recording"],
        "custom": {CHECKSUM_KEY: clip.checksum} if clip.checksum else None,
        "type": whole["type"],
    }


def finetuning_flags(folder: Path, written: Path, replaced: Path | None = None) -> str:
    """For the training manifests of `folder`, with `written` and without `replaced`."""
    gone = {path.resolve() for path in (written, replaced) if path}
    others = [path for path in find_manifests(folder, "train") if path.resolve() not in gone]
    train = [word for path in without_sample([*others, written]) for word in ("--train-cuts", path)]
    return shlex.join(map(str, ["--manifest-dir", folder, *train]))
