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
    unfinished: bytes = b""  # Of a letter.


class LmScorer:
    def __init__(
        self, model: LanguageModel, vocabulary: Vocabulary, weights: Weights, unspaced: bool
    ) -> None:
        """In `unspaced` text a word may end anywhere."""
        self._model, self._spellings, self._weights, self._unspaced = (
            model,
            vocabulary.spellings,
            weights,
            unspaced,
        )
        self.start: Hashable = _State(model.start)
        self.steps, self._advance = lru_cache(_CACHED)(self._steps), lru_cache(_CACHED)(self._advance_on)
        self._letters = lru_cache(_CACHED)(self._letters_of)
        self._follow = self._after_character if model.of_characters else self._after_letter

    def finish(self, state: _State) -> float:
        context, gain = (
            (state.context, 0.0) if self._model.of_characters else self._close(state.context, state.word)
        )
        return gain + self._weights.lm_weight * self._model.finish(context) - self._advance(state.word)

    def _steps(self, state: _State, token: int) -> list[tuple[_State, float]]:
        (letters, unfinished), before = self._letters(state.unfinished, token), self._advance(state.word)
        ways = [(state.context, state.word, -before)]
        for letter in letters:
            ways = [
                (*way, gain + more)
                for context, word, gain in ways
                for way, more in self._follow(context, word, letter)
            ]
            if len(ways) > _MOST_WAYS:
                ways = sorted(ways, key=lambda way: way[2] + self._advance(way[1]))[-_MOST_WAYS:]
        # Of ways to one state, the best comes last.
        gains = {
            _State(context, word, unfinished): gain + self._advance(word)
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
            yield (context, " " * (self._model.knows(" ") and context != self._model.start)), 0.0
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
        weights, (context, score) = self._weights, self._model.score(context, unit)
        return context, weights.lm_weight * score + weights.word_score + weights.unknown_score * (
            not self._model.knows(unit)
        )

    def _advance_on(self, word: str) -> float:
        """What a word that has begun is likely to cost. Otherwise a hypothesis would gain by ending none."""
        if not word.strip():
            return 0.0
        weights, (known, unknown) = self._weights, self._model.foresee(word)
        as_unknown = weights.lm_weight * unknown + weights.unknown_score
        return weights.word_score + (
            as_unknown if known is None else max(as_unknown, weights.lm_weight * known)
        )
