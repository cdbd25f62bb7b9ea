"""The transducer's searches, for one utterance.

A search holds no model. It yields a question and is sent the answer, so many can share a pass of the device.
"""

import math
from collections.abc import Generator, Sequence
from itertools import accumulate
from typing import TypeVar

import numpy as np

from earful.objectives.recognition.emission import Emission
from earful.objectives.recognition.prefixes import BEAM_WIDTH_NATS, EMPTY, Prefixes, best
from earful.text.vocabulary import BLANK

Result = TypeVar("Result")
Question = tuple[Sequence[int], list[list[int]]]  # Frames, and the decoder's contexts.
Search = Generator[Question, np.ndarray, Result]  # Answers are (frames × contexts, tokens) log probabilities.

_MOST_TOKENS_PER_FRAME = 10  # Keeps an untrained model from emitting for ever.
_LOOKAHEAD_FRAMES = 16


def greedy(frames: int, context_size: int) -> Search[list[Emission]]:
    tokens, found, frame = [BLANK] * context_size, list[Emission](), 0
    while frame < frames:
        # Nothing changes until a token is emitted, so several frames can be tried at once.
        scores = yield range(frame, min(frame + _LOOKAHEAD_FRAMES, frames)), [tokens[-context_size:]]
        choices = scores.argmax(-1).tolist()
        blanks = next((offset for offset, token in enumerate(choices) if token != BLANK), len(choices))
        frame += blanks
        if blanks < len(choices):
            tokens.append(choices[blanks])
            found.append(Emission(tokens[-1], frame, 1, float(scores[blanks].max())))
            frame += len(found) >= _MOST_TOKENS_PER_FRAME and found[-_MOST_TOKENS_PER_FRAME].frame == frame
    return found


def beam(frames: int, context_size: int, size: int) -> Search[list[Emission]]:
    """Frame by frame. Alignments that give the same tokens are summed."""
    prefixes = Prefixes()
    hypotheses = {EMPTY: 0.0}
    likeliest: dict[int, tuple[float, Emission]] = {}  # Of the ways in which each prefix got its last token.
    for frame in range(frames):
        emitting, hypotheses = hypotheses, {}
        for _ in range(_MOST_TOKENS_PER_FRAME + 1):
            own = yield [frame], [prefixes.last(prefix, context_size) for prefix in emitting]
            scores = own + np.array(list(emitting.values()))[:, None]
            for prefix, row in zip(emitting, scores, strict=True):
                hypotheses[prefix] = np.logaddexp(hypotheses.get(prefix, -math.inf), row[BLANK])
            scores[:, BLANK] = -math.inf
            floor, parents = max(hypotheses.values()) - BEAM_WIDTH_NATS, list(emitting)
            top = (divmod(index, scores.shape[1]) for index in np.argsort(-scores, axis=None)[:size].tolist())
            emitting = {}
            for i, token in top:
                if scores[i, token] > floor:
                    emitting[longer := prefixes.extend(parents[i], token)] = scores[i, token]
                    way = scores[i, token], Emission(token, frame, 1, float(own[i, token]))
                    likeliest[longer] = max(way, likeliest.get(longer, way))
            if not emitting:
                break
        hypotheses = best(hypotheses, size)
    found = [likeliest[prefix][1] for prefix in prefixes.path(next(iter(hypotheses)))]
    in_order = accumulate((emission.frame for emission in found), max)
    return [emission._replace(frame=frame) for emission, frame in zip(found, in_order, strict=True)]
