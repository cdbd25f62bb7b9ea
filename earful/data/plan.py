"""An epoch is a list of micro-batches, computed from the seed, the epoch and the cuts' lengths alone."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from earful.batch import FRAME_HOP, FRAME_WINDOW, SAMPLE_RATE
from earful.config import Settings, setting
from earful.data.splits import SHORTEST_CLIP

_GRID_STEPS_PER_OCTAVE = 8
_NOTABLE_SHARE = 0.1
_OVERHANG = FRAME_WINDOW - FRAME_HOP


@dataclass(frozen=True)
class PlanConfig(Settings):
    """Micro-batches"""

    max_duration: float = setting(
        87.5,
        "most seconds of audio in one micro-batch; it decides the memory used, and base and large choose it "
        "on a GPU",
        at_least=0.1,
    )

    def batch_lengths(self, lengths: np.ndarray) -> np.ndarray:
        """What each cut is padded to. No cut may be longer than `max_duration`."""
        return np.minimum(padded_lengths(lengths), int(self.max_duration * SAMPLE_RATE))


@dataclass(frozen=True)
class CropConfig(PlanConfig):
    """Micro-batches"""

    max_sample_size: int = setting(250_000, "crop longer cuts to this many samples", at_least=SHORTEST_CLIP)
    random_crop: bool = setting(True, "crop at a random place; 0 keeps the start")

    def batch_lengths(self, lengths: np.ndarray) -> np.ndarray:
        """What each cut is cropped to."""
        longest = min(self.max_sample_size, int(self.max_duration * SAMPLE_RATE))
        frames, most = (lengths - _OVERHANG) // FRAME_HOP, (longest - _OVERHANG) // FRAME_HOP
        step = _grid_step(frames)
        return np.where(frames >= most, most, frames // step * step) * FRAME_HOP + _OVERHANG


@dataclass(frozen=True)
class Planned:
    rows: np.ndarray  # Into the cut table.
    samples: int  # What each is cropped or padded to.
    seed: int


def plan_epoch(lengths: np.ndarray, config: PlanConfig, seed: int, epoch: int) -> list[Planned]:
    """Every cut appears once. The number of micro-batches is the same for every seed and epoch."""
    rng = np.random.default_rng([seed, epoch])
    budget = int(config.max_duration * SAMPLE_RATE)
    rounded = config.batch_lengths(lengths)
    plan = []
    for samples in np.unique(rounded).tolist():
        bucket = rng.permutation(np.flatnonzero(rounded == samples))
        for rows in np.array_split(bucket, math.ceil(len(bucket) / (budget // samples))):
            plan.append(Planned(rows, samples, int(rng.integers(2**63))))
    return [plan[index] for index in rng.permutation(len(plan))]


def largest_batches(plan: Sequence[Planned]) -> list[Planned]:
    """Memory peaks with the most audio or, through attention, with the longest rows."""
    return [max(plan, key=lambda planned: len(planned.rows) * planned.samples**power) for power in (1, 2)]


def typical_batches(plan: Sequence[Planned]) -> list[Planned]:
    """The fullest of each length, the largest first. A single row needs other graphs: a few go without."""
    audio = [0, 0]
    for planned in plan:
        audio[len(planned.rows) == 1] += len(planned.rows) * planned.samples
    fewest = 1 if audio[1] > _NOTABLE_SHARE * sum(audio) else 2
    by_size = sorted(plan, key=lambda planned: len(planned.rows))
    fullest = {(p.samples, len(p.rows) == 1): p for p in by_size if len(p.rows) >= fewest}
    return sorted(fullest.values(), key=lambda p: (len(p.rows) == 1, -len(p.rows) * p.samples))


def padded_lengths(lengths: np.ndarray) -> np.ndarray:
    """The next lengths on the grid."""
    frames = -(-(lengths - _OVERHANG) // FRAME_HOP)
    step = _grid_step(frames)
    return -(-frames // step) * step * FRAME_HOP + _OVERHANG


def _grid_step(frames: np.ndarray) -> np.ndarray:
    """Lengths lie on a geometric grid. Few distinct shapes keep kernel caches and allocators warm."""
    return np.maximum(1, 2 ** np.log2(frames).astype(np.int64) // _GRID_STEPS_PER_OCTAVE)
