"""The transducer's searches, for one utterance.

A search holds no model. It yields a question and is sent the answer, so many can share a pass of the device.
"""

import math
from collections.abc import Generator, Sequence
from typing import TypeVar

import numpy as np

from earful.objectives.recognition.prefixes import BEAM_WIDTH_NATS, EMPTY, Prefixes, best
from earful.text.vocabulary import BLANK

Result = TypeVar("Result")
Question = tuple[Sequence[int], list[list[int]]]  # Frames, and the decoder's contexts.
Search = Generator[Question, np.ndarray, Result]  # Answers are (frames × contexts, tokens) log probabilities.

_MOST_TOKENS_PER_FRAME = 10  # Keeps an untrained model from emitting for ever.
_LOOKAHEAD_FRAMES = 16


def greedy(frames: int, context_size: int) -> Search[tuple[list[int], int]]:
    """Returns the tokens, and the number of frames that emit none."""
    tokens, times, frame = [BLANK] * context_size, list[int](), 0
    while frame < frames:
        # Nothing changes until a token is emitted, so several frames can be tried at once.
        scores = yield range(frame, min(frame + _LOOKAHEAD_FRAMES, frames)), [tokens[-context_size:]]
        choices = scores.argmax(-1).tolist()
        blanks = next((offset for offset, token in enumerate(choices) if token != BLANK), len(choices))
        frame += blanks
        if blanks < len(choices):
            tokens.append(choices[blanks])
            times.append(frame)
            frame += times[-_MOST_TOKENS_PER_FRAME:].count(frame) == _MOST_TOKENS_PER_FRAME
    return tokens[context_size:], frames - len(set(times))


def beam(frames: int, context_size: int, size: int) -> Search[list[int]]:
    """Frame by frame. Alignments that give the same tokens are summed."""
    prefixes = Prefixes()
    hypotheses = {EMPTY: 0.0}
    for frame in range(frames):
        emitting, hypotheses = hypotheses, {}
        for _ in range(_MOST_TOKENS_PER_FRAME + 1):
            scores = yield [frame], [prefixes.last(prefix, context_size) for prefix in emitting]
            scores = scores + np.array(list(emitting.values()))[:, None]
            for prefix, row in zip(emitting, scores, strict=True):
                hypotheses[prefix] = np.logaddexp(hypotheses.get(prefix, -math.inf), row[BLANK])
            scores[:, BLANK] = -math.inf
            floor, parents = max(hypotheses.values()) - BEAM_WIDTH_NATS, list(emitting)
            top = (divmod(index, scores.shape[1]) for index in np.argsort(-scores, axis=None)[:size].tolist())
            emitting = {
                prefixes.extend(parents[i], token): scores[i, token]
                for i, token in top
                if scores[i, token] > floor
            }
            if not emitting:
                break
        hypotheses = best(hypotheses, size)
    return prefixes.tokens(next(iter(hypotheses)))
