"""The transducer's beam search."""

import heapq
import math
from collections.abc import Sequence
from itertools import accumulate

import numpy as np
from torch import Tensor

from earful.decoding.ctc_search import BEAM_WIDTH_NATS
from earful.objectives.recognition.greedy_search import MOST_TOKENS_PER_FRAME, Emission, TransducerSearch
from earful.objectives.recognition.transducer import TransducerHead
from earful.text.vocabulary import BLANK

_EMPTY = 0  # The prefix without tokens.


def transducer_beam_search(head: TransducerHead, rows: Sequence[Tensor], beam: int) -> list[list[Emission]]:
    """Each row is an utterance's (frames, width)."""
    return head.run_searches(rows, [_search(len(row), head.context_size, beam) for row in rows])


def _search(frames: int, context_size: int, beam: int) -> TransducerSearch:
    """Frame by frame. Alignments that give the same tokens are summed."""
    prefixes = _Prefixes()
    hypotheses = {_EMPTY: 0.0}
    likeliest: dict[int, tuple[float, Emission]] = {}  # Of the ways in which each prefix got its last token.
    for frame in range(frames):
        emitting = hypotheses  # Those that have not yet taken this frame's blank.
        hypotheses = {}
        for _ in range(MOST_TOKENS_PER_FRAME + 1):
            log_probabilities = yield [frame], [prefixes.last(prefix, context_size) for prefix in emitting]
            scores = log_probabilities + np.array(list(emitting.values()))[:, None]
            for prefix, row in zip(emitting, scores, strict=True):
                hypotheses[prefix] = np.logaddexp(hypotheses.get(prefix, -math.inf), row[BLANK])
            scores[:, BLANK] = -math.inf
            floor = max(hypotheses.values()) - BEAM_WIDTH_NATS
            parents = list(emitting)
            emitting = {}
            for index in np.argsort(-scores, axis=None)[:beam].tolist():
                parent, token = divmod(index, scores.shape[1])
                score = scores[parent, token]
                if score > floor:
                    longer = prefixes.extend(parents[parent], token)
                    emitting[longer] = score
                    way = score, Emission(token, frame, 1, float(log_probabilities[parent, token]))
                    likeliest[longer] = max(way, likeliest.get(longer, way))
            if not emitting:
                break
        hypotheses = _prune(hypotheses, beam)
    found = [likeliest[prefix][1] for prefix in prefixes.path(next(iter(hypotheses)))]
    in_order = accumulate((emission.frame for emission in found), max)
    return [emission._replace(frame=frame) for emission, frame in zip(found, in_order, strict=True)]


class _Prefixes:
    """Token sequences as numbers in a trie, so that extending one costs the same however long it is."""

    def __init__(self) -> None:
        self._nodes = [(_EMPTY, BLANK)]  # (the prefix without its last token, that token)
        self._numbers: dict[tuple[int, int], int] = {}

    def extend(self, prefix: int, token: int) -> int:
        number = self._numbers.setdefault((prefix, token), len(self._nodes))
        if number == len(self._nodes):
            self._nodes.append((prefix, token))
        return number

    def last(self, prefix: int, count: int) -> list[int]:
        """The final tokens, with blanks before the first."""
        tokens = []
        for _ in range(count):
            prefix, token = self._nodes[prefix]
            tokens.append(token)
        return tokens[::-1]

    def path(self, prefix: int) -> list[int]:
        """Its prefixes, from the first token's to itself."""
        path = []
        while prefix != _EMPTY:
            path.append(prefix)
            prefix = self._nodes[prefix][0]
        return path[::-1]


def _prune(scores: dict[int, float], beam: int) -> dict[int, float]:
    """The beam, best first."""
    top = heapq.nlargest(beam, scores.items(), key=lambda item: item[1])
    return {prefix: score for prefix, score in top if score >= top[0][1] - BEAM_WIDTH_NATS}
