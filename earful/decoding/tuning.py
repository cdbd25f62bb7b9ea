"""Choosing a language model's weights on dev cuts, so that no cut is scored with weights tuned on it."""

import logging
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from earful.batch import SAMPLE_RATE
from earful.data.cuts import CutTable
from earful.data.fingerprints import stored_fingerprints
from earful.data.leaks import HeldOut
from earful.data.manifest import read_manifest_cuts
from earful.decoding.lm_scorer import Weights
from earful.decoding.transcriber import LmSearch, Transcriber, Utterance
from earful.errors import UserError
from earful.objectives.recognition.greedy_search import tokens_of
from earful.settings import flag
from earful.text.edits import count_errors
from earful.text.rule import is_unspaced

logger = logging.getLogger(__name__)

_MOST_SECONDS = 3600
_BEAM = 5  # There are some forty searches.
_GRID = {
    "unknown_score": (-16.0, -8.0, -4.0, -2.0, -1.0, 0.0, 1.0, 2.0, 4.0),
    "lm_weight": (0.0, 0.25, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0),
    "word_score": (-4.0, -2.0, -1.0, 0.0, 1.0, 2.0, 4.0, 6.0),
}
_REACH = 2  # Steps that are tried on either side, after a first round that tries all.
_FIRST_LOOK = 8  # Utterances. Two sets of weights are compared again whenever that number has doubled.
_CLEAR = 2.0  # Standard errors.
_NEGLIGIBLE = 0.01  # A share of the errors.


def tune(transcriber: Transcriber, cuts: CutTable, rule: Callable[[str], str]) -> Weights:
    """The recogniser runs only once."""
    assert transcriber.lm_search
    cuts = _subset(cuts)
    logger.info("Tuning the language model's weights on %s.", cuts.describe())
    utterances = transcriber.keep([cuts.clip(row) for row in range(len(cuts))])
    beam = min(_BEAM, transcriber.search.beam)
    tuner = Tuner(transcriber.lm_search, utterances, list(cuts.texts), rule, beam)
    free = [name for name in _GRID if name not in transcriber.search.fixed_weights]
    best = tuner.choose(transcriber.weights, free)
    flags = " ".join(f"{flag(name)} {value:g}" for name, value in best._asdict().items())
    logger.info(
        f"Chose {flags}: {'CER' if tuner.by_letters else 'WER'} {tuner.error_rate(best):.2%} on those cuts, "
        f"and {tuner.error_rate(transcriber.weights):.2%} before."
    )
    return best


class Tuner:
    """Coordinate descent, which searches only as many utterances as each comparison needs."""

    def __init__(
        self,
        search: LmSearch,
        utterances: Sequence[Utterance],
        texts: Sequence[str],
        rule: Callable[[str], str],
        beam: int = _BEAM,
    ) -> None:
        self._search = search
        self._rule = rule
        self._beam = beam
        order = np.random.default_rng(0).permutation(len(texts))  # The first few must stand for all.
        self._utterances = [utterances[row] for row in order]
        self._references = [rule(texts[row]) for row in order]
        self.by_letters = is_unspaced(" ".join(self._references))
        self.errors: dict[Weights, list[int]] = {}  # In each utterance that has been searched with them.

    def choose(self, best: Weights, free: Sequence[str]) -> Weights:
        tried = {best}
        reach = math.inf
        while True:
            before = best
            for name in free:
                for weights in _neighbours(best, name, reach):
                    if weights not in tried and self._beats(weights, best):
                        best = weights
                    tried.add(weights)
            if best == before:
                return best
            reach = _REACH

    def error_rate(self, weights: Weights) -> float:
        words = " ".join(self._references).split()
        total = sum(map(len, words)) if self.by_letters else len(words)
        return self._errors(weights, len(self._references)).sum() / max(1, total)

    def _beats(self, challenger: Weights, best: Weights) -> bool:
        """A paired test, which ends once the challenger is clearly better, or can gain little at most."""
        count = _FIRST_LOOK
        while True:
            errors = self._errors(best, count)
            gains = errors - self._errors(challenger, count)
            doubt = _CLEAR * math.sqrt(1 + np.square(gains).sum())
            if count >= len(self._references) or gains.sum() > doubt:
                return gains.sum() > 0
            if gains.sum() + doubt < _NEGLIGIBLE * errors.sum():
                return False
            count *= 2

    def _errors(self, weights: Weights, count: int) -> np.ndarray:
        errors = self.errors.setdefault(weights, [])
        for row in range(len(errors), min(count, len(self._references))):
            found = self._search(self._utterances[row], weights, self._beam)
            hypothesis = self._rule(self._search.vocabulary.decode(tokens_of(found)))
            counts = count_errors([(self._references[row], hypothesis)])
            errors.append(counts["letter_errors" if self.by_letters else "errors"])
        return np.array(errors[:count])


def _subset(cuts: CutTable) -> CutTable:
    """At most about `_MOST_SECONDS`, chosen by the hashes of their ids, with the longest first."""
    rows = np.argsort(cuts.numbers("id_key"))
    rows = rows[: np.searchsorted(cuts.samples[rows].cumsum(), _MOST_SECONDS * SAMPLE_RATE) + 1]
    return cuts.take(rows[np.argsort(-cuts.samples[rows], kind="stable")])


def _neighbours(weights: Weights, name: str, reach: float) -> list[Weights]:
    """With that weight moved along its grid. The nearest come first, so that they win a tie."""
    grid = _GRID[name]
    place = grid.index(getattr(weights, name))
    distances = {value: abs(other - place) for other, value in enumerate(grid)}
    values = sorted(grid, key=distances.__getitem__)
    return [weights._replace(**{name: value}) for value in values if distances[value] <= reach]


class Fold(NamedTuple):
    scored: CutTable
    tuned_on: CutTable


def choose_folds(cuts: CutTable, manifest: Path, dev: CutTable, dev_manifest: Path) -> list[Fold]:
    """One, if they have no audio in common. Otherwise each half of the speakers is tuned without its own."""
    stored = stored_fingerprints([manifest, dev_manifest])

    def repeats(scored: CutTable) -> np.ndarray:
        """For each dev cut, whether it has audio of these."""
        ids = set(scored.ids)
        held_out = HeldOut((cut for cut in read_manifest_cuts(manifest) if cut.id in ids), stored)
        found = {cut.id for cut, _ in held_out.repeats(lambda: read_manifest_cuts(dev_manifest))}
        return np.array([id in found for id in dev.ids])

    shared = repeats(cuts)
    if not shared.any():
        return [Fold(cuts, dev)]
    for key in ("group_key", "id_key"):  # The cuts of a single speaker are halved one by one.
        first = _first_half(cuts.numbers(key), cuts.samples)
        if first.all():
            continue
        folds = []
        for half in (cuts.take(first), cuts.take(~first)):
            excluded = repeats(half) | np.isin(dev.numbers(key), half.numbers(key))
            folds.append(Fold(half, dev.take(~excluded)))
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
    is_first = np.zeros(len(lengths), bool)
    lead = 0.0  # Of the first half over the second.
    for group in np.argsort(-lengths, kind="stable"):
        is_first[group] = lead <= 0
        lead += lengths[group] if is_first[group] else -lengths[group]
    return is_first[of_cut]
