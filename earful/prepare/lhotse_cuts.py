"""lhotse cuts from elsewhere, as a source to be checked."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from earful.batch import SAMPLE_RATE
from earful.data.manifest import Cut, parse_cut, read_manifest
from earful.prepare.corpus import Corpus, Utterance, name_and_split, tidy
from earful.prepare.locator import Locator
from earful.prepare.pieces import LONGEST_UNCUT
from earful.prepare.tables import read_rows
from earful.text.files import TextReader

logger = logging.getLogger(__name__)


def holds_cuts(path: Path, reader: TextReader) -> bool:
    first = next((line for _, line in reader.lines(path) if line.strip()), "")
    if not first.lstrip().startswith("{"):
        return False
    _, row = next(read_rows(path, reader.lines(path)))
    return str(row.get("type")).endswith("Cut")


def read_lhotse(path: Path, audio_root: Path | None) -> Corpus:
    name, split = name_and_split(path)
    cuts = [cut for parts in read_manifest(path, lambda fields: list(_parts(fields))) for cut in parts]
    locator = Locator(path, [cut.path for cut in cuts], audio_root)
    if next(read_manifest(path, lambda fields: "kmeans" in (fields.get("custom") or {})), False):
        logger.warning("The labels in %s are not carried over. To use them, name it with --train-cuts.", path)
    return Corpus(
        name,
        [
            Utterance(
                cut.id,
                locator.locate(cut.path),
                split,
                tidy(cut.speaker),
                tidy(cut.text),
                (cut.start / SAMPLE_RATE, (cut.start + cut.samples) / SAMPLE_RATE),
                cut.channel,
                cut.recording,
            )
            for cut in cuts
        ],
        has_lists=True,
    )


def _parts(fields: dict[str, Any]) -> Iterator[Cut]:
    """A long cut with several transcribed supervisions stands for those."""
    supervisions = fields.get("supervisions") or []
    if fields.get("duration", 0) <= LONGEST_UNCUT or sum(bool(part.get("text")) for part in supervisions) < 2:
        yield parse_cut(fields)
        return
    for part in supervisions:
        place = {"start": fields["start"] + part["start"], "duration": part["duration"]}
        yield parse_cut(fields | place | {"id": part["id"], "supervisions": [part]})
