"""The greedy searches, which validation runs. The beam searches are in decoding/.

A transducer's search holds no model. It yields a query and is sent the joiner's scores for it, so that the
searches of many utterances can share one pass of the device.
"""

from collections.abc import Generator, Sequence
from typing import NamedTuple

import numpy as np

from earful.text.vocabulary import BLANK

MOST_TOKENS_PER_FRAME = 10  # Keeps an untrained transducer from emitting for ever.
_LOOKAHEAD_FRAMES = 16


class Emission(NamedTuple):
    """One token of a hypothesis. Every search returns a list of them."""

    token: int
    frame: int
    frames: int  # For which it lasts.
    log_probability: float  # In its best frame.


Query = tuple[Sequence[int], list[list[int]]]  # Frames, and the decoder's contexts.
# It is sent log probabilities of shape (frames × contexts, tokens).
TransducerSearch = Generator[Query, np.ndarray, list[Emission]]


def tokens_of(emissions: list[Emission]) -> list[int]:
    return [emission.token for emission in emissions]


def emissions_along(path: np.ndarray, log_probabilities: np.ndarray) -> list[Emission]:
    """Collapse a CTC path, given each frame's token and that token's log probability."""
    starts = np.flatnonzero(np.diff(path, prepend=-1))
    if not len(starts):
        return []
    lengths = np.diff(starts, append=len(path))
    peaks = np.maximum.reduceat(log_probabilities, starts)
    runs = zip(path[starts].tolist(), starts.tolist(), lengths.tolist(), peaks.tolist(), strict=True)
    return [Emission(*run) for run in runs if run[0] != BLANK]


def greedy_transducer_search(frames: int, context: list[int]) -> TransducerSearch:
    """`context` holds the tokens that the decoder sees first: blanks, or those that a stream has so far."""
    tokens = list(context)
    found: list[Emission] = []
    frame = 0
    while frame < frames:
        # Nothing changes until a token is emitted, so several frames can be tried at once.
        scores = yield range(frame, min(frame + _LOOKAHEAD_FRAMES, frames)), [tokens[-len(context) :]]
        choices = scores.argmax(-1).tolist()
        blanks = next((offset for offset, token in enumerate(choices) if token != BLANK), len(choices))
        frame += blanks
        if blanks < len(choices):
            tokens.append(choices[blanks])
            found.append(Emission(tokens[-1], frame, 1, float(scores[blanks].max())))
            if len(found) >= MOST_TOKENS_PER_FRAME and found[-MOST_TOKENS_PER_FRAME].frame == frame:
                frame += 1
    return found
