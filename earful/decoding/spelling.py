"""How likely a word is that a language model lacks, by how the words that it has are spelt."""

from collections.abc import Sequence
from functools import lru_cache

from earful.text.ngrams import END, START, UNKNOWN, Ngrams

_ORDER, _MOST_WORDS = 4, 50_000


class SpellingModel:
    """Scores are log10 probabilities."""

    def __init__(self, words: Sequence[str]) -> None:
        model = Ngrams.estimate(words[:: len(words) // _MOST_WORDS + 1], _ORDER)
        self._entries = {name: (log, backoff) for level in model.entries() for name, log, backoff in level}
        self._next, self.beginning = lru_cache(2**16)(self._look_up), lru_cache(2**16)(self._beginning)

    def _beginning(self, text: str) -> float:
        return self.beginning(text[:-1]) + self._next(text[-_ORDER:-1], text[-1]) if text else 0.0

    def whole(self, word: str) -> float:
        return self.beginning(word) + self._next(word[1 - _ORDER :], END)

    def _look_up(self, before: str, letter: str) -> float:
        context, cost = [START, *before][1 - _ORDER :], 0.0
        letter = letter if letter in self._entries else UNKNOWN
        while (name := " ".join([*context, letter])) not in self._entries:
            cost += self._entries.get(" ".join(context), (0, 0))[1]
            context = context[1:]
        return cost + self._entries[name][0]
