"""A language model's part in the CTC search: it follows a hypothesis letter by letter."""

import codecs
from collections.abc import Hashable, Iterator
from functools import lru_cache
from typing import NamedTuple

from earful.decoding.language_model import Context, LanguageModel
from earful.text.vocabulary import Vocabulary

_CACHED = 2**16
_MOST_WAYS = 8  # Of splitting one token into words.
_LONGEST_WORD = 60  # A longer one is scored in parts, as a recogniser may never write a space.


class Weights(NamedTuple):
    lm_weight: float
    word_score: float
    unknown_score: float


class _State(NamedTuple):
    context: Context
    word: str = ""  # What is written of the next one. Among characters, a space that is yet to be scored.
    unfinished: bytes = b""  # The first bytes of a letter.


class LmScorer:
    def __init__(
        self, model: LanguageModel, vocabulary: Vocabulary, weights: Weights, unspaced: bool
    ) -> None:
        """In `unspaced` text a word may end anywhere."""
        self._model = model
        self._spellings = vocabulary.spellings
        self._weights = weights
        self._unspaced = unspaced
        self.start: Hashable = _State(model.start)
        self.steps = lru_cache(_CACHED)(self._steps)
        self._look_ahead = lru_cache(_CACHED)(self._look_ahead_of)
        self._letters = lru_cache(_CACHED)(self._letters_of)
        self._follow = self._after_character if model.of_characters else self._after_letter

    def finish(self, state: _State) -> float:
        context = state.context
        gain = 0.0
        if not self._model.of_characters:
            context, gain = self._close(context, state.word)
        return gain + self._weights.lm_weight * self._model.finish(context) - self._look_ahead(state.word)

    def _steps(self, state: _State, token: int) -> list[tuple[_State, float]]:
        letters, unfinished = self._letters(state.unfinished, token)
        ways = [(state.context, state.word, -self._look_ahead(state.word))]
        for letter in letters:
            ways = [
                (*way, gain + more)
                for context, word, gain in ways
                for way, more in self._follow(context, word, letter)
            ]
            if len(ways) > _MOST_WAYS:
                ways = sorted(ways, key=lambda way: way[2] + self._look_ahead(way[1]))[-_MOST_WAYS:]
        # Of ways to one state, the best comes last.
        gains = {
            _State(context, word, unfinished): gain + self._look_ahead(word)
            for context, word, gain in sorted(ways)
        }
        return list(gains.items())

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
        unit = word if self._model.knows(word) else self._model.rule(word)
        return self._unit(context, unit) if unit else (context, 0.0)

    def _unit(self, context: Context, unit: str) -> tuple[Context, float]:
        context, score = self._model.score(context, unit)
        gain = self._weights.lm_weight * score + self._weights.word_score
        if not self._model.knows(unit):
            gain += self._weights.unknown_score
        return context, gain

    def _look_ahead_of(self, word: str) -> float:
        """What a word that has begun is likely to cost. Otherwise a hypothesis would gain by ending none."""
        if not word.strip():
            return 0.0
        known, unknown = self._model.look_ahead(word)
        best = self._weights.lm_weight * unknown + self._weights.unknown_score
        if known is not None:
            best = max(best, self._weights.lm_weight * known)
        return self._weights.word_score + best
