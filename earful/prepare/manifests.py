"""Pieces of audio as lhotse cut manifests."""

import gzip
import hashlib
import json
from bisect import bisect
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from itertools import accumulate
from pathlib import Path

from lhotse import AudioSource, MonoCut, MultiCut, Recording, SupervisionSegment
from lhotse.augmentation import Resample

from earful.audio.reading import ALL_CHANNELS
from earful.batch import SAMPLE_RATE
from earful.data.index import encoded
from earful.data.manifest import CHECKSUM_KEY
from earful.disk import atomic
from earful.disk.identity import file_digest
from earful.prepare.naming import Piece

_SUBSET_SOURCE = "train-clean-100"
_SUBSET_HOURS = {"finetune-1h": 1.0, "finetune-10h": 10.0}  # Not named train*, which pretraining reads.


def finetuning_subsets(splits: dict[str, list[Piece]]) -> dict[str, list[Piece]]:
    """The same on every machine, and each holds the smaller ones."""
    shuffled = sorted(
        splits.get(_SUBSET_SOURCE, []), key=lambda piece: hashlib.sha256(encoded(piece.id)).digest()
    )
    ends = list(accumulate(piece.samples / SAMPLE_RATE / 3600 for piece in shuffled))
    return {
        name: shuffled[: bisect(ends, hours)]
        for name, hours in _SUBSET_HOURS.items()
        if ends and ends[0] <= hours < ends[-1]
    }


def write_manifests(folder: Path, manifests: Mapping[str, Iterable[Piece]]) -> bool:
    """None is replaced until all are written. Returns whether any has changed."""
    changed = False
    with ExitStack() as stack:
        for name, pieces in manifests.items():
            scratch = stack.enter_context(atomic.replacing(folder / name))
            # Without a name or a time in it, the same cuts make the same bytes.
            with scratch.open("wb") as file, gzip.GzipFile("", "wb", 5, file, mtime=0) as lines:
                for piece in pieces:
                    lines.write(json.dumps(_cut(piece).to_dict()).encode() + b"\n")
            if file_digest(scratch) == file_digest(folder / name):
                scratch.unlink()
            else:
                changed = True
    return changed


def _cut(piece: Piece) -> MonoCut | MultiCut:
    utterance, facts = piece.utterance, piece.facts
    channels = list(range(facts.channels))
    recording = Recording(
        piece.recording,
        [AudioSource("file", channels, facts.path)],
        SAMPLE_RATE,
        facts.samples,
        facts.samples / SAMPLE_RATE,
        transforms=None if facts.rate == SAMPLE_RATE else [Resample(facts.rate, SAMPLE_RATE).to_dict()],
    )
    several = utterance.channel == ALL_CHANNELS and facts.channels > 1
    channel, duration = channels if several else max(0, utterance.channel), piece.samples / SAMPLE_RATE
    words = SupervisionSegment(
        piece.id, recording.id, 0, duration, channel, piece.text, utterance.language, utterance.speaker
    )
    kind = MultiCut if several else MonoCut
    return kind(
        piece.id,
        piece.start / SAMPLE_RATE,
        duration,
        channel,
        [words],
        recording=recording,
        custom={CHECKSUM_KEY: facts.checksum},
    )
