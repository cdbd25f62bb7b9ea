"""An epoch is a list of micro-batches, computed from the seed, the epoch and the cuts' lengths alone."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from earful.batch import FRAME_HOP, FRAME_WINDOW, SAMPLE_RATE
from earful.data.balance import Groups
from earful.data.splits import SHORTEST_CLIP
from earful.settings import AUTO, Settings, setting

_GRID_STEPS_PER_OCTAVE = 8
_NOTABLE_SHARE = 0.1
_BLOCK = 2**20
_OVERHANG = FRAME_WINDOW - FRAME_HOP


@dataclass(frozen=True)
class PlanConfig(Settings):
    """Micro-batches"""

    max_duration: float = setting(
        87.5,
        "most seconds of audio in one micro-batch, which decides the memory used; auto: what fits the GPU",
        at_least=0.1,
        automatic=True,
    )
    nominal_max_duration: float = setting(
        87.5,
        "what auto stands for on a CPU, or with a fixed --accum-grad",
        at_least=0.1,
        needs=("--max-duration auto", lambda settings: settings.max_duration == AUTO),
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
        frames = (lengths - _OVERHANG) // FRAME_HOP
        most = (longest - _OVERHANG) // FRAME_HOP
        step = _grid_step(frames)
        return np.where(frames >= most, most, frames // step * step) * FRAME_HOP + _OVERHANG


@dataclass(frozen=True)
class PlannedBatch:
    rows: np.ndarray  # The indices of its cuts.
    samples: int  # What each is cropped or padded to.
    seed: int


@dataclass(frozen=True)
class Plan(Sequence[PlannedBatch]):
    """As arrays, since a large corpus has millions of micro-batches."""

    rows: np.ndarray
    batches: np.ndarray  # For each: where it begins in `rows`, its number of cuts, its samples and its seed.

    def __len__(self) -> int:
        return len(self.batches)

    def __getitem__(self, selection: Any) -> Any:
        if isinstance(selection, slice):
            return Plan(self.rows, self.batches[selection])
        first, count, samples, seed = self.batches[selection].tolist()
        return PlannedBatch(self.rows[first : first + count], samples, seed)

    @property
    def shapes(self) -> np.ndarray:
        """(rows, samples), each with an entry per micro-batch."""
        return self.batches[:, 1:3].T


@dataclass(frozen=True)
class Balance:
    groups: Groups
    shares: np.ndarray

    def repeats(self, rounded: np.ndarray) -> np.ndarray:
        """How often an epoch takes each group's cuts, if it is to have as much audio as without balancing."""
        audio = np.bincount(self.groups.of_cut, rounded)
        return self.shares * audio.sum() / audio


def plan_epoch(
    lengths: np.ndarray, config: PlanConfig, seed: int, epoch: int, balance: Balance | None = None
) -> Plan:
    """Without `balance`, every cut appears once. Every seed and epoch has as many micro-batches."""
    rng = np.random.default_rng([seed, epoch])
    budget = int(config.max_duration * SAMPLE_RATE)
    rounded = np.concatenate(
        [config.batch_lengths(lengths[n : n + _BLOCK]) for n in range(0, len(lengths), _BLOCK)]
    )
    buckets = {samples: np.flatnonzero(rounded == samples) for samples in np.unique(rounded).tolist()}
    taken = _balanced(buckets, balance, balance.repeats(rounded), seed, epoch) if balance else buckets.items()
    rows = []
    batches = []
    first = 0
    for samples, bucket in taken:
        rng.shuffle(bucket)
        count = math.ceil(len(bucket) / (budget // samples))
        sizes = len(bucket) // count + (np.arange(count) < len(bucket) % count)
        firsts = first + sizes.cumsum() - sizes
        batches.append(
            np.stack([firsts, sizes, np.full(count, samples), rng.integers(2**63, size=count)], axis=1)
        )
        rows.append(bucket)
        first += len(bucket)
    del rounded, buckets, taken
    listed = np.concatenate(batches)
    return Plan(np.concatenate(rows), listed[rng.permutation(len(listed))])


def _balanced(
    buckets: dict[int, np.ndarray], balance: Balance, repeats: np.ndarray, seed: int, epoch: int
) -> Iterator[tuple[int, np.ndarray]]:
    """A group's cuts of one length stand in a ring, and each epoch goes on where the one before stopped."""
    rng = np.random.default_rng([seed])
    owed = np.zeros(len(repeats))
    for samples, bucket in buckets.items():
        of_cut = balance.groups.of_cut[bucket]
        taken = []
        rings = np.split(bucket[of_cut.argsort(kind="stable")], np.bincount(of_cut).cumsum()[:-1])
        for group, ring in enumerate(rings):
            if len(ring):
                owed[group] += repeats[group] * len(ring)
                count = max(1, round(owed[group]))  # No cut may be left out for good.
                owed[group] -= count
                taken.append(rng.permutation(ring)[(epoch * count + np.arange(count)) % len(ring)])
        yield samples, np.concatenate(taken)


def largest_batches(plan: Plan) -> list[PlannedBatch]:
    """Memory peaks with the most audio or, through attention, with the longest rows."""
    rows, samples = plan.shapes
    return [plan[int((rows * samples.astype(float) ** power).argmax())] for power in (1, 2)]


def typical_batches(plan: Plan) -> list[PlannedBatch]:
    """The fullest of each length, the largest first. A single row needs other graphs: a few go without."""
    rows, samples = plan.shapes
    fewest = 1 if samples[rows == 1].sum() > _NOTABLE_SHARE * (rows * samples).sum() else 2
    by_size = np.flatnonzero(rows >= fewest)[np.argsort(-rows[rows >= fewest], kind="stable")]
    _, firsts = np.unique((2 * samples + (rows == 1))[by_size], return_index=True)
    fullest = (plan[number] for number in by_size[firsts].tolist())
    return sorted(fullest, key=lambda p: (len(p.rows) == 1, -len(p.rows) * p.samples))


def padded_lengths(lengths: np.ndarray) -> np.ndarray:
    """The next lengths on the grid."""
    frames = -(-(lengths - _OVERHANG) // FRAME_HOP)
    step = _grid_step(frames)
    return -(-frames // step) * step * FRAME_HOP + _OVERHANG


def _grid_step(frames: np.ndarray) -> np.ndarray:
    """Lengths lie on a geometric grid. Few distinct shapes keep kernel caches and allocators warm."""
    return np.maximum(1, 2 ** np.log2(frames).astype(np.int64) // _GRID_STEPS_PER_OCTAVE)
