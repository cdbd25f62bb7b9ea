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
_DISTINCTIVE = 3  # Times the order: so many units are known even in the midst of a longer line.
_CACHED = 2**17

Context = tuple[int, ...]


class LanguageModel:
    """Scores are log10 probabilities. A unit is a word or, in a model of characters, one of those."""

    def __init__(self, path: Path, vocabulary: Vocabulary) -> None:
        self.rule = vocabulary.rule
        self._kenlm, words, self._order, self._comments = load_model(path)
        self.start: Context = (words.index(START),)
        self._end, self._score = words.index(END), lru_cache(_CACHED)(self._ask_kenlm)
        self._alone = [self._ask_kenlm((), id) for id in range(len(words))]
        spoken = {
            id: word
            for id, word in enumerate(words)
            if word not in (UNKNOWN, START, END, *_SPACES[:3]) and self._alone[id] > _IMPOSSIBLE
        }
        self.of_characters = all(len(word) == 1 or word.startswith("<") for word in spoken.values())
        # Of several spellings that the rule makes alike, the commonest stands for all.
        by_rarity = sorted(spoken, key=self._alone.__getitem__)
        convert = self.rule.letters if self.of_characters else self.rule
        self._ids = {unit: id for id in by_rarity if (unit := convert(spoken[id])) and " " not in unit}
        self._check_spelling(path, vocabulary)
        if self.of_characters and (space := next(filter(words.__contains__, _SPACES), None)):
            self._ids[" "] = words.index(space)

        logs = np.array([self._alone[id] for id in self._ids.values()])
        self._any_unknown = math.log10(_share_of_unknown(logs))
        self._spelling = SpellingModel([unit for unit in self._ids if unit != " "])
        self._beginnings: dict[str, float] = defaultdict(float)
        for unit, probability in zip(self._ids, (10**logs).tolist(), strict=True):
            for length in range(1, len(unit) + 1):
                self._beginnings[unit[:length]] += probability

    def knows(self, unit: str) -> bool:
        return unit in self._ids

    def score(self, context: Context, unit: str) -> tuple[Context, float]:
        id = self._ids.get(unit, 0)
        score = self._score(context, id)
        # A recording may hold many sentences, and nothing tells where one ends.
        if context != self.start and (anew := self.finish(context) + self._score(self.start, id)) > score:
            context, score = self.start, anew
        if (
            self.of_characters
        ):  # The recogniser knows how common each is. Counted twice, rare ones would vanish.
            score -= self._alone[id]
        elif not id:  # <unk> gives only the cost of backing off: toolkits make its own probability up.
            score += self._any_unknown + self._spelling.whole(unit) - self._alone[id]
        return (*context, id)[1 - self._order :], score

    def finish(self, context: Context) -> float:
        return self._score(context, self._end)

    def foresee(self, beginning: str) -> tuple[float | None, float]:
        """The scores of all known words that begin so, if there are any, and of all unknown ones."""
        known = self._beginnings.get(beginning)
        return math.log10(known) if known else None, self._any_unknown + self._spelling.beginning(beginning)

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
        inside = len(ids) >= _DISTINCTIVE * self._order
        contexts = {(), self.start} if inside else {self.start}
        for id in ids:
            # A recording may hold many sentences.
            anew = {self.start for context in contexts if context and self._lists(context, self._end)}
            contexts = {(*each, id)[1 - self._order :] for each in contexts | anew if self._lists(each, id)}
            contexts |= anew if id == self._ids.get(" ") else set()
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
        own, backoff = (
            self._score(context, each) - self._score(context[1:], each) for each in (id, *self.start)
        )
        return abs(own - backoff) > _ROUNDING

    def _ask_kenlm(self, context: Context, id: int) -> float:
        opens = context[:1] == self.start
        state = self._kenlm.start(not opens)
        for earlier in context[opens:]:
            state, _ = self._kenlm.score(state, earlier)
        return self._kenlm.score(state, id)[1]

    def _check_spelling(self, path: Path, vocabulary: Vocabulary) -> None:
        unspellable = [unit for unit in reversed(self._ids) if vocabulary.encode(unit) is None]
        lost, total = (
            sum(10 ** self._alone[self._ids[unit]] for unit in units) for units in (unspellable, self._ids)
        )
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
    sizes, shares = ends - np.arange(len(logs)), below[ends] - below[:-1]
    largest = np.argmax(sizes * (shares >= _LEAST_UNKNOWN))
    return float(np.clip(shares[largest], _LEAST_UNKNOWN, _MOST_UNKNOWN))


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
