"""ABX (Schatz et al., 2013): is a triphone X nearer to A, of its kind, than to B, whose middle differs?"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain, compress
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from earful.batch import FRAME_RATE
from earful.evaluation.linear import Rate
from earful.evaluation.phones import Segment

_MOST_ITEMS = 10  # Of one triphone and speaker.
_MOST_OTHER_SPEAKERS = 5  # Of X.
_LONGEST_ITEM = 2 * FRAME_RATE
_LARGEST_GAP = 0.011  # Seconds between phones that still touch.
_NO_PHONES = {"sil", "sp", "spn", "nsn", "pau", "h#", "<eps>", "<unk>", "<sil>"}
_FEWEST_TRIALS = 100
_DISTANCES_AT_ONCE, _PAIRS_AT_ONCE = 2**24, 2**13


class Item(NamedTuple):
    row: int  # Of the sample.
    speaker: str
    phone: str
    frames: range  # Among those of all rows.


class _Block(NamedTuple):
    """One speaker's items of one context, which serve as A and B, and all that serve as their X."""

    own: list[Item]
    xs: list[Item]  # It begins with `own`.


class _Trial(NamedTuple):
    """One X, against the As of its phone and the Bs of one other."""

    within: bool  # Whether X is of the speaker of A and B.
    phones: tuple[str, str]  # Of X, and of B.
    speaker: str  # Of A and B.
    cell: tuple[int, str]  # The block, and the speaker of X.
    row: int  # Of X.


class AbxTask:
    def __init__(
        self, segments: Sequence[Sequence[Segment]], speakers: Sequence[str], frames: np.ndarray
    ) -> None:
        """Each has an entry per row. Rows of unknown speakers are left out."""
        groups: dict[tuple[str, str], dict[str, dict[str, list[Item]]]] = {}  # By context, phone, speaker.
        for context, item in _items(segments, speakers, frames):
            by_speaker = groups.setdefault(context, {}).setdefault(item.phone, {})
            by_speaker.setdefault(item.speaker, []).append(item)
        rng = np.random.default_rng(0)
        self._blocks = [block for of_context in groups.values() for block in _blocks(of_context, rng)]
        self._trials = [_trials(block) for block in self._blocks]
        trials = []
        for number, (block, (_, phones, valid)) in enumerate(zip(self._blocks, self._trials, strict=True)):
            speaker = block.own[0].speaker
            for place, b in np.argwhere(valid):
                x = block.xs[place]
                trials.append(
                    _Trial(x.speaker == speaker, (x.phone, phones[b]), speaker, (number, x.speaker), x.row)
                )
        # kind -> which trials are its own, their weights, and the rows of their X
        self.kinds: dict[str, tuple[np.ndarray, np.ndarray, np.ndarray]] = {}
        for kind in ("within", "across"):
            own = np.array([trial.within == (kind == "within") for trial in trials], dtype=bool)
            kept = list(compress(trials, own))
            if len(kept) >= _FEWEST_TRIALS:
                _, rows = np.unique([trial.row for trial in kept], return_inverse=True)
                weights = _weights([(trial.phones, trial.speaker, trial.cell) for trial in kept])
                self.kinds[kind] = own, weights, rows

    def errors(self, frames: Tensor) -> dict[str, Rate]:
        """`frames` holds those of all rows. The intervals resample the utterances of X."""
        if not self.kinds:
            return {}
        outcomes = []
        distances = _distances(F.normalize(frames, dim=1), self._blocks)
        for block, (is_a, phones, valid), distance in zip(self._blocks, self._trials, distances, strict=True):
            is_b = np.array([[item.phone == phone for phone in phones] for item in block.own])
            wrong = (np.sign(distance[:, :, None] - distance[:, None, :]) + 1) / 2  # (X, A, B)
            by_b = (wrong * is_a[:, :, None]).sum(1) / is_a.sum(1, keepdims=True).clip(1)
            outcomes.append((by_b @ is_b / is_b.sum(0))[valid])
        errors = np.concatenate(outcomes)
        return {
            kind: Rate.of(
                np.bincount(rows, weights * errors[own]).tolist(), np.bincount(rows, weights).tolist()
            )
            for kind, (own, weights, rows) in self.kinds.items()
        }


def _items(
    segments: Sequence[Sequence[Segment]], speakers: Sequence[str], frames: np.ndarray
) -> Iterator[tuple[tuple[str, str], Item]]:
    offsets = frames.cumsum() - frames
    for row, (phones, speaker, offset) in enumerate(zip(segments, speakers, offsets, strict=True)):
        if not speaker:
            continue
        for before, middle, after in zip(phones, phones[1:], phones[2:], strict=False):
            # Rounded, as a time of 0.07 is a little more or less than that.
            first = max(0, math.ceil(round(FRAME_RATE * before[0] - 0.5, 6)))
            end = min(frames[row], math.floor(round(FRAME_RATE * after[1] - 0.5, 6)) + 1)
            spoken = _NO_PHONES.isdisjoint(each[2].lower() for each in (before, middle, after))
            touching = max(middle[0] - before[1], after[0] - middle[1]) <= _LARGEST_GAP
            if spoken and touching and 0 < end - first <= _LONGEST_ITEM:
                yield (
                    (before[2], after[2]),
                    Item(row, speaker, middle[2], range(offset + first, offset + end)),
                )


def _blocks(groups: dict[str, dict[str, list[Item]]], rng: np.random.Generator) -> Iterator[_Block]:
    """`groups` has one context's items by phone and speaker."""

    def some(options: list, most: int) -> list:
        return options if len(options) <= most else [options[n] for n in rng.permutation(len(options))[:most]]

    groups = {
        phone: {speaker: some(items, _MOST_ITEMS) for speaker, items in by_speaker.items()}
        for phone, by_speaker in groups.items()
    }
    for speaker in dict.fromkeys(chain(*groups.values())):
        spoken = [by_speaker for by_speaker in groups.values() if speaker in by_speaker]
        if len(spoken) > 1:
            own = [item for by_speaker in spoken for item in by_speaker[speaker]]
            others = (
                some([items for other, items in by_speaker.items() if other != speaker], _MOST_OTHER_SPEAKERS)
                for by_speaker in spoken
            )
            yield _Block(own, [*own, *chain.from_iterable(chain(*others))])


def _trials(block: _Block) -> tuple[np.ndarray, list[str], np.ndarray]:
    """Which items are an A for each X, the phones that B may have, and which (X, phone) make a trial."""
    is_a = np.array([[a.phone == x.phone and a is not x for a in block.own] for x in block.xs])
    phones = sorted({item.phone for item in block.own})
    differs = np.array([[phone != x.phone for phone in phones] for x in block.xs])
    return is_a, phones, differs & is_a.any(1, keepdims=True)


def _weights(trials: list[tuple]) -> np.ndarray:
    """For a mean within each cell, then over a speaker's cells, over speakers, and over pairs of phones.

    A trial is its (pair, speaker, cell).
    """
    branches: dict[tuple, set[object]] = defaultdict(set)
    for number, trial in enumerate(trials):
        for depth, branch in enumerate((*trial, number)):
            branches[trial[:depth]].add(branch)
    return np.array([1 / math.prod(len(branches[trial[:depth]]) for depth in range(4)) for trial in trials])


def _distances(frames: Tensor, blocks: list[_Block]) -> Iterator[np.ndarray]:
    """Each block's, (X, own). Many blocks are warped together, as one alone is mostly overhead."""
    cosines = []
    pairs = []
    size = 0
    for number, block in enumerate(blocks, 1):
        rows, columns = (np.array([len(item.frames) for item in part]) for part in (block.xs, block.own))
        xs = frames[torch.from_numpy(np.concatenate([item.frames for item in block.xs]))]
        cosines.append((xs @ xs[: columns.sum()].T).flatten())
        corners = size + (rows.cumsum() - rows)[:, None] * columns.sum() + columns.cumsum() - columns
        pairs.append(np.stack(np.broadcast_arrays(corners, columns.sum(), rows[:, None], columns)))
        size += len(cosines[-1])
        if size > _DISTANCES_AT_ONCE or number == len(blocks):
            angles = torch.cat(cosines).clamp(-1, 1).acos() / math.pi
            table = torch.from_numpy(np.concatenate([part.reshape(4, -1) for part in pairs], axis=1))
            found = torch.empty(table.size(1))
            for some in (table[2] * _LONGEST_ITEM + table[3]).argsort().split(_PAIRS_AT_ONCE):
                found[some] = _warp(angles, *table[:, some].to(frames.device)).cpu()
            for part, flat in zip(pairs, found.split([part[0].size for part in pairs]), strict=True):
                yield flat.numpy().reshape(part.shape[1:])
            cosines.clear()
            pairs.clear()
            size = 0


def _warp(angles: Tensor, corners: Tensor, strides: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Dynamic time warping: the mean distance along the cheapest path through each pair's rectangle.

    The rectangles lie flat in `angles`. It goes by anti-diagonals, whose cells do not depend on each other.
    Entry i + 1 is the cell in row i.
    """
    i = torch.arange(int(rows.max()), device=angles.device)[:, None]
    starts = corners + i.minimum(rows - 1) * strides
    last_diagonal = rows + columns - 2
    cost = angles.new_full((len(i) + 1, len(corners)), math.inf)
    length = torch.zeros_like(cost)
    earlier_cost = cost.clone()
    earlier_cost[0] = 0
    earlier_length = torch.zeros_like(cost)
    found = torch.zeros_like(cost[0])
    for diagonal in range(int(last_diagonal.max()) + 1):
        best, steps = earlier_cost[:-1], earlier_length[:-1]
        for neighbour in (slice(1, None), slice(None, -1)):  # To the left, and above.
            steps = torch.where(cost[neighbour] < best, length[neighbour], steps)
            best = best.minimum(cost[neighbour])
        earlier_cost, earlier_length = cost, length
        # A cell outside the rectangle reads any distance: no path to the last corner goes through it.
        distance = angles.take(starts + (diagonal - i).clamp(min=0).minimum(columns - 1))
        cost = F.pad(best + distance, (0, 0, 1, 0), value=math.inf)
        length = F.pad(steps + 1, (0, 0, 1, 0))
        found = torch.where(last_diagonal == diagonal, (cost / length).gather(0, rows[None])[0], found)
    return found
