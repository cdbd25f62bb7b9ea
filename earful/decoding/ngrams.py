"""An n-gram model with interpolated, modified Kneser-Ney smoothing (Chen and Goodman, 1998)."""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

UNKNOWN, START, END = "<unk>", "<s>", "</s>"
_START_ID, _END_ID = 1, 2
NEVER = -99.0  # ARPA's log10 of 0.
# For text that is too little, or too regular, to estimate them.
_USUAL_DISCOUNTS = np.array([0, 0.5, 1, 1.5])


@dataclass
class _Level:
    """The n-grams of one length. `context` and `suffix` are rows of the level before."""

    context: np.ndarray
    word: np.ndarray
    suffix: np.ndarray
    count: np.ndarray
    opens: np.ndarray  # Whether it begins with <s>.


@dataclass(frozen=True)
class Ngrams:
    words: list[str]
    levels: list[_Level]
    probabilities: list[np.ndarray]
    backoffs: list[np.ndarray]

    @classmethod
    def estimate(cls, sentences: Iterable[Sequence[str]], order: int) -> Self:
        ids = {UNKNOWN: 0, START: _START_ID, END: _END_ID}
        text = array("i")
        for sentence in sentences:
            text.extend([_START_ID, *(ids.setdefault(word, len(ids)) for word in sentence), _END_ID])
        levels = _count(np.frombuffer(text, np.int32), len(ids), order)
        probabilities = []
        backoffs = []
        lower = np.array([1 / (len(ids) - 1)])  # Below the unigrams, all words but <s> are alike.
        for level, longer in zip(levels, [*levels[1:], None], strict=True):
            count = level.count
            if longer:  # Where it is a fallback, an n-gram counts once for each word that it follows.
                count = np.where(level.opens, count, np.bincount(longer.suffix, minlength=len(count)))
            count = np.where(level.word == _START_ID, 0, count)
            discount = _discounts(count)[count.clip(max=3)]
            total = np.bincount(level.context, count, len(lower))
            discounted = np.bincount(level.context, discount, len(lower))
            spare = np.divide(discounted, total, np.ones(len(lower)), where=total > 0)
            lower = (count - discount) / total[level.context] + spare[level.context] * lower[level.suffix]
            probabilities.append(lower)
            backoffs.append(spare)
        return cls(list(ids), levels, probabilities, [*backoffs[1:], np.ones(len(lower))])

    @property
    def share_of_singletons(self) -> float:
        """Good and Turing's estimate of the share of new text that is unknown."""
        counts = self.levels[0].count[_END_ID + 1 :]
        return float((counts == 1).sum() / counts.sum())

    def entries(self) -> Iterator[Iterator[tuple[str, float, float]]]:
        """For each length, its n-grams with the log10 of their probability and of their back-off weight."""
        names = [""]
        for level, probability, backoff in zip(self.levels, self.probabilities, self.backoffs, strict=True):
            pairs = zip(level.context.tolist(), level.word.tolist(), strict=True)
            names = [f"{names[context]} {self.words[word]}".lstrip() for context, word in pairs]
            logs = np.where(level.word == _START_ID, NEVER, np.log10(probability))
            yield zip(names, logs.tolist(), np.log10(backoff).tolist(), strict=True)

    def arpa(self) -> Iterator[str]:
        yield "\\data\\\n"
        yield from (f"ngram {n}={len(level.word)}\n" for n, level in enumerate(self.levels, 1))
        for n, entries in enumerate(self.entries(), 1):
            yield f"\n\\{n}-grams:\n"
            for name, log, backoff in entries:
                yield (
                    f"{log:.6f}\t{name}\t{backoff:.6f}\n" if n < len(self.levels) else f"{log:.6f}\t{name}\n"
                )
        yield "\n\\end\\\n"


def _count(text: np.ndarray, size: int, order: int) -> list[_Level]:
    every = np.arange(size)
    none = np.zeros(size, np.int64)
    levels = [_Level(none, every, none, np.bincount(text, minlength=size), every == _START_ID)]
    rows = text.astype(np.int64)  # Of the n-gram that ends at each place; -1 if its sentence is too short.
    while len(levels) < order:
        places = np.flatnonzero((rows[:-1] >= 0) & (text[1:] != _START_ID)) + 1
        if not len(places):
            break
        keys, first, found, count = np.unique(
            rows[places - 1] * size + text[places], return_index=True, return_inverse=True, return_counts=True
        )
        context, word = np.divmod(keys, size)
        levels.append(_Level(context, word, rows[places[first]], count, levels[-1].opens[context]))
        rows = np.full(len(text), -1)
        rows[places] = found
    return levels


def _discounts(counts: np.ndarray) -> np.ndarray:
    """For a count of 0, 1, 2, and 3 or more."""
    n = np.bincount(counts.clip(max=5), minlength=5)
    if not n[1:5].all():
        return _USUAL_DISCOUNTS
    k = np.arange(1, 4)
    discounts = k - (k + 1) * n[1] / (n[1] + 2 * n[2]) * n[k + 1] / n[k]
    return np.array([0, *discounts]) if (discounts > 0).all() else _USUAL_DISCOUNTS
