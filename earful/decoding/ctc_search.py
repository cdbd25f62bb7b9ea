"""CTC's prefix beam search (Hannun et al., 2014), with or without a language model."""

import heapq
import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from torch import Tensor

from earful.objectives.recognition.ctc import CtcHead
from earful.objectives.recognition.greedy_search import Emission
from earful.text.vocabulary import BLANK

Candidates = dict[int, float]  # A frame's likely tokens, the best first, and the blank.
BEAM_WIDTH_NATS = 12.0  # What scores this much below the best is dropped.
_MOST_CANDIDATES = 50
_MARGIN = 2.0  # Nats below the beam from which the scorer, or other alignments, may still lift a prefix.
_WITHOUT_SCORER = ((None, 0.0),)  # One next state, which adds nothing.


class Scorer(Protocol):
    """What a language model adds to the scores. Equal states have equal futures."""

    start: Hashable

    def steps(self, state: Any, token: int) -> Sequence[tuple[Hashable, float]]:
        """The states that the token may lead to, each with its score."""

    def finish(self, state: Any) -> float: ...


@dataclass(slots=True)
class _Prefix:
    state: Hashable
    bonus: float  # From the scorer.
    last: Emission
    before: Any  # The emissions before the last, as nested pairs.
    on_blank: float = -math.inf  # The log probability of its alignments that end in a blank,
    on_token: float = -math.inf  # in its last token,
    total: float = -math.inf  # and in either.

    @property
    def score(self) -> float:
        return self.total + self.bonus


def ctc_beam_search(head: CtcHead, rows: Sequence[Tensor], beam: int) -> list[list[Emission]]:
    """Each row is an utterance's (frames, width)."""
    return [prefix_search(candidates(scores.numpy(), beam), beam) for scores in head.log_probabilities(rows)]


def candidates(scores: np.ndarray, beam: int) -> Iterator[Candidates]:
    """`scores` is one utterance's (frames, tokens) log probabilities."""
    for frame in scores:
        likely = np.flatnonzero(frame > frame.max() - BEAM_WIDTH_NATS)
        likely = likely[np.argsort(-frame[likely])[: min(beam, _MOST_CANDIDATES)]]
        yield dict(zip(likely.tolist(), frame[likely].tolist(), strict=True)) | {BLANK: float(frame[BLANK])}


def prefix_search(frames: Iterable[Candidates], beam: int, scorer: Scorer | None = None) -> list[Emission]:
    """A hypothesis scores the sum over its alignments. Only the beam is kept, so memory does not grow."""
    empty = _Prefix(scorer.start if scorer else None, 0.0, Emission(BLANK, 0, 0, 0.0), None)
    empty.on_blank = empty.total = 0.0
    prefixes = {0: empty}  # By a hash of each one's tokens and states.
    for time, frame in enumerate(frames):
        grown = {key: _held(prefix, frame, time) for key, prefix in prefixes.items()}
        if len(frame) > 1:
            _extend(prefixes, grown, frame, time, beam, scorer)
            grown = _prune(grown, beam, recombine=scorer is not None)
        prefixes = grown
    best = max(
        prefixes.values(), key=lambda prefix: prefix.score + (scorer.finish(prefix.state) if scorer else 0)
    )
    found = [best.last]
    before = best.before
    while before:
        before, last = before
        found.append(last)
    return found[-2::-1]  # The first stands for the empty prefix.


def _held(prefix: _Prefix, frame: Candidates, time: int) -> _Prefix:
    """One frame later, with no new token."""
    last = prefix.last
    on_blank = prefix.total + frame[BLANK]
    if last.token not in frame or prefix.on_token == -math.inf:
        return _Prefix(prefix.state, prefix.bonus, last, prefix.before, on_blank, -math.inf, on_blank)
    score = frame[last.token]
    if last.frame + last.frames == time and score > frame[BLANK]:
        last = Emission(last.token, last.frame, last.frames + 1, max(last.log_probability, score))
    on_token = prefix.on_token + score
    return _Prefix(
        prefix.state, prefix.bonus, last, prefix.before, on_blank, on_token, _add(on_blank, on_token)
    )


def _extend(
    prefixes: dict[int, _Prefix],
    grown: dict[int, _Prefix],
    frame: Candidates,
    time: int,
    beam: int,
    scorer: Scorer | None,
) -> None:
    """Add each prefix with each token to `grown`, unless it has no chance of a place in the beam."""
    rivals = sorted(prefix.score for prefix in grown.values())  # A heap, of the best so far.
    rivals[:0] = [-math.inf] * (beam - len(rivals))
    floor = rivals[-1] - BEAM_WIDTH_NATS
    tokens = [(token, score) for token, score in frame.items() if token != BLANK]
    for key, prefix in prefixes.items():
        for token, score in tokens:
            if prefix.total + prefix.bonus + score < max(floor, rivals[0] - _MARGIN):
                break
            mass = (prefix.on_blank if token == prefix.last.token else prefix.total) + score
            for state, gain in scorer.steps(prefix.state, token) if scorer else _WITHOUT_SCORER:
                longer_key = hash((key, token, state))
                longer = grown.get(longer_key)
                if longer is None:
                    value = mass + prefix.bonus + gain
                    if value <= max(floor, rivals[0]):
                        continue
                    longer = _Prefix(state, prefix.bonus + gain, prefix.last, None)
                    grown[longer_key] = longer
                    heapq.heapreplace(rivals, value)
                    floor = max(floor, value - BEAM_WIDTH_NATS)
                if mass > longer.total:  # The likelier alignments give the times.
                    longer.last = Emission(token, time, 1, score)
                    longer.before = (prefix.before, prefix.last)
                longer.on_token = _add(longer.on_token, mass)
                longer.total = _add(longer.total, mass)


def _prune(prefixes: dict[int, _Prefix], beam: int, recombine: bool) -> dict[int, _Prefix]:
    """The best first. Of prefixes with the same future only one can win, so the others make room."""
    ranked = sorted(((prefix.score, key) for key, prefix in prefixes.items()), reverse=True)
    kept: dict[Hashable, int] = {}
    for score, key in ranked:
        if len(kept) == beam or score < ranked[0][0] - BEAM_WIDTH_NATS:
            break
        kept.setdefault((prefixes[key].state, prefixes[key].last.token) if recombine else key, key)
    return {key: prefixes[key] for key in kept.values()}


def _add(first: float, second: float) -> float:
    """In the log domain. `np.logaddexp` takes ten times as long."""
    if first < second:
        first, second = second, first
    return first if second == -math.inf else first + math.log1p(math.exp(second - first))
