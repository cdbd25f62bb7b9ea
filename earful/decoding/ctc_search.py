"""CTC's prefix beam search (Hannun et al., 2014), with or without a language model.

Tuning runs this loop millions of times. So it uses plain tuples, and probabilities in place of their
logarithms, which it rescales in each frame.
"""

import heapq
import math
from collections.abc import Iterable, Iterator, Sequence
from operator import itemgetter
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from earful.objectives.recognition.ctc import CtcHead
from earful.objectives.recognition.greedy_search import Emission
from earful.text.vocabulary import BLANK

BEAM_WIDTH_NATS = 12.0  # What scores this much below the best is dropped.
_WIDTH = math.exp(-BEAM_WIDTH_NATS)
_MARGIN = math.exp(-2.0)  # From so far below the beam, the scorer or other alignments may lift a prefix.
_MOST_CANDIDATES = 50
_BLOCK = 100  # Frames

Candidates = tuple[float, dict[int, float]]  # Of a frame: the blank, and its likely tokens, the best first.
# The next state, a number that it shares with the states that have the same future, and a factor.
Step = tuple[Any, int, float]
_History = tuple[Any, int, int, int, float]  # What came before, and a token's id, frame, frames and peak.
# The probability of a prefix, of its alignments that end in a blank, and of those that end in its last token;
# a hash of its tokens and states; its state and future; and its history.
_Prefix = tuple[float, float, float, int, Any, int, _History]
_PROBABILITY = itemgetter(0)


class Scorer(Protocol):
    """The factors by which a language model multiplies a prefix's probability."""

    start: Any

    def steps(self, state: Any, token: int) -> Sequence[Step]: ...

    def finish(self, state: Any) -> float: ...


class _NoScorer:
    """Its state is a hash of the tokens, so no two prefixes are recombined."""

    start = 0

    def steps(self, state: int, token: int) -> Sequence[Step]:
        state = hash((state, token))
        return ((state, state, 1.0),)

    def finish(self, state: int) -> float:
        return 1.0


def ctc_beam_search(head: CtcHead, rows: Sequence[Tensor], beam: int) -> list[list[Emission]]:
    """Each row is an utterance's (frames, width)."""
    return [prefix_search(candidates(scores.numpy(), beam), beam) for scores in head.log_probabilities(rows)]


def candidates(scores: np.ndarray, beam: int) -> Iterator[Candidates]:
    """`scores` is one utterance's (frames, tokens) log probabilities."""
    for block in torch.from_numpy(scores).split(_BLOCK):
        best, tokens = block.topk(min(beam, _MOST_CANDIDATES, block.size(1)))
        likely = (best > best[:, :1] - BEAM_WIDTH_NATS) & (tokens != BLANK)
        ids, probabilities = tokens[likely].tolist(), best[likely].double().exp().tolist()
        blanks = block[:, BLANK].double().exp().tolist()
        start = 0
        for blank, end in zip(blanks, likely.sum(1).cumsum(0).tolist(), strict=True):
            yield blank, dict(zip(ids[start:end], probabilities[start:end], strict=True))
            start = end


def prefix_search(frames: Iterable[Candidates], beam: int, scorer: Scorer | None = None) -> list[Emission]:
    """A hypothesis scores the sum over its alignments. Only the beam is kept, so memory does not grow."""
    scorer = scorer or _NoScorer()
    prefixes: list[_Prefix] = [(1.0, 1.0, 0.0, 0, scorer.start, 0, (None, BLANK, 0, 0, 1.0))]
    for time, frame in enumerate(frames):
        scale = 1 / prefixes[0][0]
        grown = _hold(prefixes, scale, frame, time)
        if frame[1]:
            _extend(prefixes, scale, grown, frame[1], time, beam, scorer)
        prefixes = _prune(grown.values(), beam)
    history = max(prefixes, key=lambda prefix: prefix[0] * scorer.finish(prefix[4]))[-1]
    found = []
    while history[0]:  # The first stands for the empty prefix.
        history, token, first, length, peak = history
        found.append(Emission(token, first, length, math.log(peak)))
    return found[::-1]


def _hold(prefixes: list[_Prefix], scale: float, frame: Candidates, time: int) -> dict[int, _Prefix]:
    """One frame later, with no new token."""
    blank, tokens = frame
    held = {}
    for total, _, on_token, key, state, future, history in prefixes:
        on_blank = total * scale * blank
        repeat = tokens.get(history[1], 0.0)
        on_token *= scale * repeat
        if repeat > blank and history[2] + history[3] == time:
            before, token, first, length, peak = history
            history = (before, token, first, length + 1, max(peak, repeat))
        held[key] = (on_blank + on_token, on_blank, on_token, key, state, future, history)
    return held


def _extend(
    prefixes: list[_Prefix],
    scale: float,
    grown: dict[int, _Prefix],
    tokens: dict[int, float],
    time: int,
    beam: int,
    scorer: Scorer,
) -> None:
    """Add each prefix with each token to `grown`, unless it has no chance of a place in the beam."""
    rivals = [0.0] * (beam - len(grown)) + sorted(map(_PROBABILITY, grown.values()))  # A heap of the best.
    floor = rivals[-1] * _WIDTH
    hopeless = max(floor, rivals[0] * _MARGIN)
    steps = scorer.steps
    for total, on_blank, _, key, state, _, history in prefixes:
        total *= scale
        for token, probability in tokens.items():
            mass = total * probability
            if mass < hopeless:
                break
            if token == history[1]:
                mass = on_blank * scale * probability
                if mass <= hopeless:
                    continue
            for next_state, future, factor in steps(state, token):
                added = mass * factor
                next_key = hash((key, future))
                if next_key in grown:
                    old, blank_part, token_part, _, _, _, times = grown[next_key]
                    if added > old:  # The likelier alignments give the times.
                        times = (history, token, time, 1, probability)
                    token_part += added
                    grown[next_key] = (
                        old + added,
                        blank_part,
                        token_part,
                        next_key,
                        next_state,
                        future,
                        times,
                    )
                elif added > rivals[0] and added > floor:
                    times = (history, token, time, 1, probability)
                    grown[next_key] = (added, 0.0, added, next_key, next_state, future, times)
                    heapq.heapreplace(rivals, added)
                    floor = max(floor, added * _WIDTH)
                    hopeless = max(floor, rivals[0] * _MARGIN)


def _prune(prefixes: Iterable[_Prefix], beam: int) -> list[_Prefix]:
    """The best first. Of prefixes with the same future only one can win, so the others make room."""
    ranked = sorted(prefixes, key=_PROBABILITY, reverse=True)
    floor = ranked[0][0] * _WIDTH
    kept: dict[int, _Prefix] = {}
    for prefix in ranked:
        if prefix[0] < floor or len(kept) == beam:
            break
        kept.setdefault(prefix[5], prefix)
    return list(kept.values())
