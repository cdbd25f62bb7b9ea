"""An n-gram model as a recogniser sees it: in the words of its text rule, and with an open vocabulary."""

import logging
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np

from earful.decoding.arpa import left_out_comment, load_model
from earful.decoding.ngrams import END, START, UNKNOWN, Ngrams
from earful.errors import UserError, some_of
from earful.text.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

SPACE = "<space>"
_SPACES = (SPACE, "<sp>", "<SPACE>", "|", "_", "\N{LOWER ONE EIGHTH BLOCK}")  # In a model of characters.
_IMPOSSIBLE = -30.0  # Toolkits write -99 for a word of their vocabulary that the text lacked.
_AS_RARE = 0.1  # In log10: words this close have been seen as seldom.
_LEAST_UNKNOWN, _MOST_UNKNOWN = 1e-4, 0.3
_ROUNDING = 1e-4  # Of a sum of KenLM's scores.
# A text of so many units counts as seen even in the middle of a longer line.
_DISTINCTIVE_WORDS, _DISTINCTIVE_CHARACTERS = 4, 18
_CACHED = 2**17
SPELLING_ORDER, _MOST_SPELLINGS = 4, 50_000

Context = tuple[int, ...]


class LanguageModel:
    """Scores are log10 probabilities. A unit is a word or, in a model of characters, one of those."""

    def __init__(self, path: Path, vocabulary: Vocabulary) -> None:
        self.rule = vocabulary.rule
        self._kenlm, words, self._order, self._comments = load_model(path)
        self.start: Context = (words.index(START),)
        self._end = words.index(END)
        self._score = lru_cache(_CACHED)(self._ask_kenlm)
        self._advance = lru_cache(_CACHED)(self._advance_by)
        self.unit_of = lru_cache(_CACHED)(self._unit_of)
        self.look_ahead = lru_cache(_CACHED)(self._look_ahead)
        self._unigrams = [self._ask_kenlm((), id) for id in range(len(words))]
        real_words = {
            id: word
            for id, word in enumerate(words)
            if word not in (UNKNOWN, START, END, *_SPACES[:3]) and self._unigrams[id] > _IMPOSSIBLE
        }
        self.of_characters = all(len(word) == 1 or word.startswith("<") for word in real_words.values())
        # Of several spellings that the rule makes alike, the commonest stands for all.
        by_rarity = sorted(real_words, key=self._unigrams.__getitem__)
        convert = self.rule.letters if self.of_characters else self.rule
        ids = {convert(real_words[id]): id for id in by_rarity}
        self._ids = {unit: id for unit, id in ids.items() if unit and " " not in unit}
        self._check_spelling(path, vocabulary)
        spaces = [word for word in _SPACES if word in words]
        if self.of_characters and spaces:
            self._ids[" "] = words.index(spaces[0])

        logs = np.array([self._unigrams[id] for id in self._ids.values()])
        self._any_unknown = math.log10(_share_of_unknown(logs))
        self._spelling = _SpellingModel([unit for unit in self._ids if unit != " "])
        self._prefixes: dict[str, float] = defaultdict(float)
        for unit, probability in zip(self._ids, (10**logs).tolist(), strict=True):
            for length in range(1, len(unit) + 1):
                self._prefixes[unit[:length]] += probability

    def knows(self, unit: str) -> bool:
        return unit in self._ids

    def score(self, context: Context, unit: str) -> tuple[Context, float]:
        id = self._ids.get(unit, 0)
        context, score = self._advance(context, id)
        return context, score if id or self.of_characters else score + self._spelling.whole(unit)

    def _advance_by(self, context: Context, id: int) -> tuple[Context, float]:
        score = self._score(context, id)
        if context != self.start:
            # A recording may hold many sentences, and nothing tells where one ends.
            as_new_sentence = self.finish(context) + self._score(self.start, id)
            if as_new_sentence > score:
                context = self.start
                score = as_new_sentence
        if self.of_characters:
            # The recogniser knows how common each is. Counted twice, rare ones would vanish.
            score -= self._unigrams[id]
        elif not id:  # <unk> gives only the cost of backing off: toolkits make its own probability up.
            score += self._any_unknown - self._unigrams[id]
        context = (*context, id)[1 - self._order :]
        # A context that is not listed scores as its tail does. With the tail, more hypotheses recombine.
        while not self._lists(context[:-1], id):
            context = context[1:]
        return context, score

    def _unit_of(self, word: str) -> str:
        return word if word in self._ids else self.rule(word)

    def finish(self, context: Context) -> float:
        return self._score(context, self._end)

    def _look_ahead(self, prefix: str) -> tuple[float | None, float]:
        """The scores of all known words that begin so, if there are any, and of all unknown ones."""
        known = self._prefixes.get(prefix)
        return math.log10(known) if known else None, self._any_unknown + self._spelling.prefix(prefix)

    def unknown_share(self, texts: Iterable[str]) -> float:
        units = [unit for text in texts for unit in self._units(text) if unit != " "]
        return sum(not self.knows(unit) for unit in units) / max(1, len(units))

    def was_built_without(self, transcripts: Iterable[str]) -> bool:
        return left_out_comment(transcripts) in self._comments

    def has_seen(self, text: str) -> bool:
        """Whether it lists every n-gram of this text, as it does for the sentences that it was built from."""
        ids = [self._ids.get(unit, 0) for unit in self._units(text)]
        if not ids or not all(ids):
            return False
        inside = len(ids) >= (_DISTINCTIVE_CHARACTERS if self.of_characters else _DISTINCTIVE_WORDS)
        contexts = {(), self.start} if inside else {self.start}
        for id in ids:
            # A recording may hold many sentences.
            anew = {self.start for context in contexts if context and self._lists(context, self._end)}
            contexts = {(*each, id)[1 - self._order :] for each in contexts | anew if self._lists(each, id)}
            if id == self._ids.get(" "):
                contexts |= anew
        return any(inside or self._lists(context, self._end) for context in contexts)

    def _units(self, text: str) -> list[str]:
        text = self.rule(text)
        if not self.of_characters:
            return text.split()
        return list(text if self.knows(" ") else text.replace(" ", ""))

    def _lists(self, context: Context, id: int) -> bool:
        """A word that is not listed after a context pays for backing off from it, as <s> always does."""
        if not context:
            return True
        gain = self._score(context, id) - self._score(context[1:], id)
        backoff = self._score(context, self.start[0]) - self._score(context[1:], self.start[0])
        return abs(gain - backoff) > _ROUNDING

    def _ask_kenlm(self, context: Context, id: int) -> float:
        begins_sentence = context[:1] == self.start
        state = self._kenlm.start(not begins_sentence)
        for earlier in context[1:] if begins_sentence else context:
            state, _ = self._kenlm.score(state, earlier)
        return self._kenlm.score(state, id)[1]

    def _check_spelling(self, path: Path, vocabulary: Vocabulary) -> None:
        unspellable = [unit for unit in reversed(self._ids) if vocabulary.encode(unit) is None]
        lost = sum(10 ** self._unigrams[self._ids[unit]] for unit in unspellable)
        total = sum(10 ** self._unigrams[id] for id in self._ids.values())
        if 2 * lost >= total:
            raise UserError(
                f"The recogniser can spell only {len(self._ids) - len(unspellable)} words of --lm {path}, "
                f"and not {some_of(unspellable) or 'its signs'}. Use a model of the same language and script."
            )
        if unspellable:
            logger.warning("The recogniser cannot spell these words of %s: %s.", path, some_of(unspellable))


def _share_of_unknown(logs: np.ndarray) -> float:
    """After Good and Turing, unknown words are as likely as those seen once are together.

    Those are the largest class of equally likely words, apart from any that were given a floor.
    """
    logs = np.sort(logs)
    below = np.append(0, (10**logs).cumsum())
    ends = logs.searchsorted(logs + _AS_RARE)
    sizes = ends - np.arange(len(logs))
    shares = below[ends] - below[:-1]
    largest = np.argmax(sizes * (shares >= _LEAST_UNKNOWN))
    return float(np.clip(shares[largest], _LEAST_UNKNOWN, _MOST_UNKNOWN))


class _SpellingModel:
    """The log10 probability of an unknown word, from an n-gram model of the known words' letters."""

    def __init__(self, words: Sequence[str]) -> None:
        model = Ngrams.estimate(words[:: len(words) // _MOST_SPELLINGS + 1], SPELLING_ORDER)
        self._entries = {name: (log, backoff) for level in model.entries() for name, log, backoff in level}
        self._next = lru_cache(2**16)(self._look_up)
        self.prefix = lru_cache(2**16)(self._prefix)

    def _prefix(self, text: str) -> float:
        return self.prefix(text[:-1]) + self._next(text[-SPELLING_ORDER:-1], text[-1]) if text else 0.0

    def whole(self, word: str) -> float:
        return self.prefix(word) + self._next(word[1 - SPELLING_ORDER :], END)

    def _look_up(self, before: str, letter: str) -> float:
        context = [START, *before][1 - SPELLING_ORDER :]
        letter = letter if letter in self._entries else UNKNOWN
        backoff = 0.0
        while " ".join([*context, letter]) not in self._entries:
            backoff += self._entries.get(" ".join(context), (0, 0))[1]
            context = context[1:]
        return backoff + self._entries[" ".join([*context, letter])][0]
