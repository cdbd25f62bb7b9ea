"""From the audit's findings to lhotse cut manifests."""

import gzip
import hashlib
import json
import re
from bisect import bisect
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path

from lhotse import AudioSource, MonoCut, MultiCut, Recording, SupervisionSegment
from lhotse.augmentation import Resample

from earful import atomic
from earful.audio.inspection import AudioFacts
from earful.audio.reading import ALL_CHANNELS
from earful.batch import SAMPLE_RATE
from earful.data.index import encoded
from earful.prepare.auditor import Finding
from earful.prepare.corpus import Utterance

_SUBSET_SOURCE = "train-clean-100"
_SUBSET_HOURS = {"finetune-1h": 1.0, "finetune-10h": 10.0}  # Not named train*, which pretraining reads.
_UNPRINTABLE = re.compile("[\0-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")


@dataclass(frozen=True, slots=True)
class Piece:
    id: str
    utterance: Utterance
    facts: AudioFacts
    start: int
    samples: int
    text: str | None

    @property
    def audio(self) -> tuple[str, int, int]:
        return self.facts.path, self.start, self.samples


def pieces_by_split(
    findings: list[Finding], taken: Mapping[str, tuple[str, int, int]]
) -> dict[str, list[Piece]]:
    """Labels are stored by id, so each is distinct, also from those `taken` by other corpora's audio."""
    pieces = [
        Piece(
            _UNPRINTABLE.sub("_", found.utterance.id) + f"-{number:04}" * (len(found.verdict.pieces) > 1),
            found.utterance,
            found.facts,
            start,
            end - start,
            found.utterance.text if found.verdict.keeps_text else None,
        )
        for found in findings
        if found.facts
        for number, (start, end) in enumerate(found.verdict.pieces)
    ]
    meanings = Counter(
        id for id, *_ in {(piece.id, piece.audio, piece.utterance.channel) for piece in pieces}
    )
    splits: dict[str, dict[str, Piece]] = {}
    for piece in pieces:
        if meanings[piece.id] > 1 or taken.get(piece.id, piece.audio) != piece.audio:
            origin = ascii((piece.utterance.path, piece.utterance.channel, piece.audio[1:]))
            piece = replace(piece, id=f"{piece.id}-{hashlib.sha256(origin.encode()).hexdigest()[:8]}")
        by_id = splits.setdefault(piece.utterance.split, {})
        if piece.id not in by_id or not by_id[piece.id].text:
            by_id[piece.id] = piece
    return {split: list(by_id.values()) for split, by_id in splits.items()}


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


def write_manifest(path: Path, pieces: Iterable[Piece]) -> None:
    with atomic.replacing(path) as scratch, gzip.open(scratch, "wt", 5, encoding="utf-8") as lines:
        for piece in pieces:
            print(json.dumps(_cut(piece).to_dict()), file=lines)


def _cut(piece: Piece) -> MonoCut | MultiCut:
    utterance, facts = piece.utterance, piece.facts
    channels = list(range(facts.channels))
    recording = Recording(
        _UNPRINTABLE.sub("_", utterance.recording or utterance.id),
        [AudioSource("file", channels, facts.path)],
        SAMPLE_RATE,
        facts.samples,
        facts.samples / SAMPLE_RATE,
        transforms=None if facts.rate == SAMPLE_RATE else [Resample(facts.rate, SAMPLE_RATE).to_dict()],
    )
    several = utterance.channel == ALL_CHANNELS and facts.channels > 1
    channel, duration = channels if several else max(0, utterance.channel), piece.samples / SAMPLE_RATE
    words = SupervisionSegment(
        piece.id, recording.id, 0, duration, channel, piece.text, speaker=utterance.speaker
    )
    kind = MultiCut if several else MonoCut
    return kind(piece.id, piece.start / SAMPLE_RATE, duration, channel, [words], recording=recording)
