"""The study's splits: dev speakers, labelled subsets, and the audio that the teacher labels."""

import hashlib
from collections.abc import Iterable
from itertools import accumulate
from pathlib import Path

import lhotse
from lhotse.cut import Cut

from benchmarks.study.steps import Result
from earful.data.manifest import find_manifests

MINUTES = (10, 45)  # Of labelled audio, at most: the dev speakers are taken out first.
_DEV_SPEAKERS = 4


def split_labelled(manifests: Path, out: Path) -> Result:
    if not find_manifests(manifests, "test"):
        raise SystemExit("--labelled needs a train and a test split.")
    train = _training_cuts(manifests)
    speakers = sorted({cut.supervisions[0].speaker for cut in train}, key=_shuffled)
    dev = speakers[: min(_DEV_SPEAKERS, len(speakers) // 2)]
    lhotse.CutSet([cut for cut in train if cut.supervisions[0].speaker in dev]).to_file(out / "dev.jsonl")
    rest = [cut for cut in train if cut.supervisions[0].speaker not in dev]
    for minutes in MINUTES:
        _sample(rest, minutes).to_file(out / f"{minutes}.jsonl")
    return {"dev_speakers": dev}


def shorten(manifests: Path, out: Path, minutes: float) -> Result:
    out.mkdir(exist_ok=True)
    cuts = _sample(_training_cuts(manifests), minutes)
    cuts.to_file(out / "part_cuts_train.jsonl.gz")
    return {"cuts": len(cuts)}


def _training_cuts(manifests: Path) -> list[Cut]:
    return [cut for path in find_manifests(manifests, "train") for cut in lhotse.load_manifest(path)]


def _sample(cuts: Iterable[Cut], minutes: float) -> lhotse.CutSet:
    cuts = sorted(cuts, key=lambda cut: _shuffled(cut.id))
    ends = accumulate(cut.duration for cut in cuts)
    return lhotse.CutSet([cut for cut, end in zip(cuts, ends, strict=True) if end <= 60 * minutes])


def _shuffled(name: str) -> bytes:
    return hashlib.sha256(name.encode()).digest()
