"""A language model's part in the CTC search: it follows a hypothesis letter by letter."""

import codecs
import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from earful.decoding.ctc_search import Step
from earful.decoding.language_model import SPELLING_ORDER, Context, LanguageModel
from earful.text.vocabulary import Vocabulary

_CACHED = 2**12  # A search soon leaves a state behind. The model keeps what is worth keeping for longer.
_MOST_WAYS = 8  # Of splitting one token into words.
_LONGEST_WORD = 60  # A longer one is scored in parts, as a recogniser may never write a space.
_LARGEST_GAIN = 300.0  # Nats. Its exponential must fit a float.

# The words so far; what is written of the next one or, among characters, a space that is yet to be scored;
# and the first bytes of a letter.
_State = tuple[Context, str, bytes]


class Weights(NamedTuple):
    lm_weight: float
    word_score: float
    unknown_score: float


class LmScorer:
    def __init__(
        self, model: LanguageModel, vocabulary: Vocabulary, weights: Weights, unspaced: bool
    ) -> None:
        """In `unspaced` text a word may end anywhere."""
        self._model = model
        self._spellings = vocabulary.spellings
        self._weights = weights
        self._unspaced = unspaced
        self._only_spaces_split = not (unspaced or model.of_characters)
        self.start: _State = (model.start, "", b"")
        self.steps = lru_cache(_CACHED)(self._steps)
        self._look_ahead = lru_cache(_CACHED)(self._look_ahead_of)
        self._letters = lru_cache(_CACHED)(self._letters_of)
        self._follow = self._after_character if model.of_characters else self._after_letter

    def finish(self, state: _State) -> float:
        context, word, _ = state
        gain = 0.0
        if not self._model.of_characters:
            context, gain = self._close(context, word)
        gain += self._weights.lm_weight * self._model.finish(context)
        return _factor(gain - self._look_ahead(word)[0])

    def _steps(self, state: _State, token: int) -> Sequence[Step]:
        context, word, unfinished = state
        letters, unfinished = self._letters(unfinished, token)
        gain = -self._look_ahead(word)[0]
        if self._only_spaces_split and " " not in letters and len(word) + len(letters) <= _LONGEST_WORD:
            return (self._step(context, word + letters, gain, unfinished, token),)
        ways = [(context, word, gain)]
        for letter in letters:
            ways = [
                (*way, gain + more)
                for context, word, gain in ways
                for way, more in self._follow(context, word, letter)
            ]
            if len(ways) > _MOST_WAYS:
                ways = sorted(ways, key=lambda way: way[2] + self._look_ahead(way[1])[0])[-_MOST_WAYS:]
        if len(ways) == 1:
            return (self._step(*ways[0], unfinished, token),)
        steps = sorted((self._step(*way, unfinished, token) for way in ways), key=lambda step: step[2])
        return tuple({step[1]: step for step in steps}.values())  # The best way to each future.

    def _step(self, context: Context, word: str, gain: float, unfinished: bytes, token: int) -> Step:
        ahead, ending = self._look_ahead(word)
        return (context, word, unfinished), hash((context, ending, unfinished, token)), _factor(gain + ahead)

    def _letters_of(self, unfinished: bytes, token: int) -> tuple[str, bytes]:
        content = unfinished + self._spellings[token]
        text, used = codecs.utf_8_decode(content, "ignore", False)
        return self._model.rule.letters(text), content[used:]

    def _after_letter(
        self, context: Context, word: str, letter: str
    ) -> Iterator[tuple[tuple[Context, str], float]]:
        must_end = letter == " " or len(word) >= _LONGEST_WORD
        if not must_end:
            yield (context, word + letter), 0.0
        if must_end or (word and self._unspaced):
            context, gain = self._close(context, word)
            yield (context, letter.strip()), gain

    def _after_character(
        self, context: Context, space: str, letter: str
    ) -> Iterator[tuple[tuple[Context, str], float]]:
        if letter == " ":  # It counts only between words.
            counts = self._model.knows(" ") and context != self._model.start
            yield (context, " " if counts else ""), 0.0
            return
        total = 0.0
        for character in space + letter:
            context, gain = self._unit(context, character)
            total += gain
        yield (context, ""), total

    def _close(self, context: Context, word: str) -> tuple[Context, float]:
        unit = self._model.unit_of(word)
        return self._unit(context, unit) if unit else (context, 0.0)

    def _unit(self, context: Context, unit: str) -> tuple[Context, float]:
        context, score = self._model.score(context, unit)
        gain = self._weights.lm_weight * score + self._weights.word_score
        if not self._model.knows(unit):
            gain += self._weights.unknown_score
        return context, gain

    def _look_ahead_of(self, word: str) -> tuple[float, str]:
        """What a word that has begun is likely to cost, and the part of it that later scores depend on.

        Without that cost, a hypothesis would gain by ending no word.
        """
        if not word.strip():
            return 0.0, word
        lm_weight, word_score, unknown_score = self._weights
        known, unknown = self._model.look_ahead(word)
        as_unknown = lm_weight * unknown + unknown_score
        if known is None:
            return word_score + as_unknown, " " + word[1 - SPELLING_ORDER :]
        return word_score + max(as_unknown, lm_weight * known), word


def _factor(gain: float) -> float:
    return math.exp(gain if -_LARGEST_GAIN < gain < _LARGEST_GAIN else math.copysign(_LARGEST_GAIN, gain))
