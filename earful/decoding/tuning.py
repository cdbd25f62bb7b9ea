"""Choosing a language model's weights on dev cuts. The recogniser runs once, and the search often."""

import logging
import math
from functools import cache

import numpy as np

from earful.batch import SAMPLE_RATE
from earful.data.cuts import CutTable
from earful.decoding.lm_scorer import Weights
from earful.decoding.transcriber import Transcriber
from earful.objectives.recognition.emission import tokens_of
from earful.settings import flag
from earful.text.scoring import count_errors
from earful.text.scoring_rule import ScoringRule
from earful.text.spacing import is_unspaced

logger = logging.getLogger(__name__)

_MOST_SECONDS = 1800
_BEAM = 8  # There are some forty searches.
_STEPS = {
    "unknown_score": (-16.0, -8.0, -4.0, -2.0, 0.0, 2.0, 4.0),
    "lm_weight": (0.0, 0.25, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0),
    "word_score": (-4.0, -2.0, -1.0, 0.0, 1.0, 2.0, 4.0, 6.0),
}
_REACH = 2  # Steps that are tried on either side, after a first round that tries all.


def tune(transcriber: Transcriber, cuts: CutTable, rule: ScoringRule) -> Weights:
    """One weight at a time moves while that lowers the errors. One that was typed stays."""
    order = np.argsort(cuts.numbers("id_key"))
    order = order[: np.searchsorted(cuts.samples[order].cumsum(), _MOST_SECONDS * SAMPLE_RATE) + 1]
    cuts, vocabulary = (
        cuts.take(order[np.argsort(-cuts.samples[order], kind="stable")]),
        transcriber.vocabulary,
    )
    logger.info("Tuning the language model's weights on %s.", cuts.describe())
    references = [rule(text) for text in cuts.texts]
    utterances = list(transcriber.candidates(map(cuts.clip, range(len(cuts)))))
    by_letters = is_unspaced(" ".join(references))

    @cache
    def error_rate(weights: Weights) -> float:
        found = (tokens_of(transcriber.lm_search(frames, weights, _BEAM)) for frames in utterances)
        counts = count_errors(zip(references, map(rule, map(vocabulary.decode, found)), strict=True))
        errors, total = ("letter_errors", "letters") if by_letters else ("errors", "words")
        return counts[errors] / max(1, counts[total])

    best, before = transcriber.weights, None
    while best != before:
        before, reach = best, _REACH if before else math.inf
        for name, steps in _STEPS.items():
            if name not in transcriber.search.typed:
                place = steps.index(getattr(best, name))
                near = sorted(
                    range(len(steps)), key=lambda other: abs(other - place)
                )  # A tie goes to the nearer.
                tried = (
                    best._replace(**{name: steps[other]}) for other in near if abs(other - place) <= reach
                )
                best = min(tried, key=error_rate)
    flags = " ".join(f"{flag(name)} {value:g}" for name, value in best._asdict().items())
    logger.info(
        f"Chose {flags}: {'CER' if by_letters else 'WER'} {error_rate(best):.2%} on those cuts, and "
        f"{error_rate(transcriber.weights):.2%} before."
    )
    return best
