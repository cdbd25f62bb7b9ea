"""Choosing a language model's weights on dev cuts. The recogniser runs once, and the search often."""

import logging
import math
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from earful.batch import SAMPLE_RATE
from earful.data.cuts import CutTable
from earful.data.leaks import HeldOut
from earful.data.manifest import read_manifest_cuts
from earful.decoding.lm_scorer import Weights
from earful.decoding.transcriber import Transcriber
from earful.errors import UserError
from earful.objectives.recognition.greedy_search import tokens_of
from earful.settings import flag
from earful.text.edits import count_errors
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


def tune(transcriber: Transcriber, cuts: CutTable, rule: Callable[[str], str]) -> Weights:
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


class Fold(NamedTuple):
    scored: CutTable
    tuned_on: CutTable


def choose_folds(cuts: CutTable, manifest: Path, dev: CutTable, dev_manifest: Path) -> list[Fold]:
    """One, if they have no audio in common. Otherwise each half of the speakers is tuned without its own."""

    def repeats(scored: CutTable) -> np.ndarray:
        """For each dev cut, whether it has audio of these."""
        ids = set(scored.ids)
        held_out = HeldOut(cut for cut in read_manifest_cuts(manifest) if cut.id in ids)
        found = {cut.id for cut in read_manifest_cuts(dev_manifest) if held_out.repeated_by(cut)}
        return np.array([id in found for id in dev.ids])

    if not (shared := repeats(cuts)).any():
        return [Fold(cuts, dev)]
    for key in ("group_key", "id_key"):  # The cuts of a single speaker are halved one by one.
        first = _first_half(cuts.numbers(key), cuts.samples)
        if first.all():
            continue
        folds = []
        for half in (cuts.take(first), cuts.take(~first)):
            barred = repeats(half) | np.isin(dev.numbers(key), half.numbers(key))
            folds.append(Fold(half, dev.take(~barred)))
        if all(any(fold.tuned_on.texts) for fold in folds):
            return folds
    if any(dev.texts[~shared]):
        return [Fold(cuts, dev.take(~shared))]
    raise UserError(
        "--tune-on has only cuts that are also scored, and too few to score one half with the weights of the "
        "other. Tune on other cuts, or leave the flag out."
    )


def _first_half(keys: np.ndarray, samples: np.ndarray) -> np.ndarray:
    """The longest group first, each goes to the half that has less audio."""
    _, of_cut = np.unique(keys, return_inverse=True)
    lengths = np.bincount(of_cut, samples)
    is_first, lead = np.zeros(len(lengths), bool), 0.0
    for group in np.argsort(-lengths, kind="stable"):
        is_first[group] = lead <= 0
        lead += lengths[group] if is_first[group] else -lengths[group]
    return is_first[of_cut]
