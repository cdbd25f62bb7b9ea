"""An n-gram model as a recogniser sees it: in the words of its text rule, and with an open vocabulary."""

import logging
import math
import mmap
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache
from itertools import takewhile
from pathlib import Path

import numpy as np

from earful.decoding.spelling import SpellingModel
from earful.errors import UserError, some_of
from earful.text.ngrams import END, START, UNKNOWN
from earful.text.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

HIGHEST_ORDER = 6  # KenLM's.
SPACE = "<space>"
_SPACES = (SPACE, "<sp>", "<SPACE>", "|", "_", "\N{LOWER ONE EIGHTH BLOCK}")  # In a model of characters.
_KENLM_MAGIC = b"mmap lm "
_AS_RARE = 0.1  # In log10: words this close to the rarest have been seen as seldom.
_MOST_UNKNOWN = 0.3
_CACHED = 2**17

Context = tuple[int, ...]


class LanguageModel:
    """Scores are log10 probabilities. A unit is a word or, in a model of characters, one of those."""

    def __init__(self, path: Path, vocabulary: Vocabulary) -> None:
        try:
            from flashlight.lib.text.decoder.kenlm import KenLM
            from flashlight.lib.text.dictionary import Dictionary
        except ImportError as error:
            raise UserError("--lm needs an optional package: pip install flashlight-text") from error
        self.rule, (listed, self._order) = vocabulary.rule, _read_words(path)
        words = list(dict.fromkeys([UNKNOWN, START, END, *filter(None, listed)]))
        try:
            self._kenlm = KenLM(str(path), Dictionary(words))
        except RuntimeError as error:
            cause = " ".join(str(error).split())[-200:]
            raise UserError(f"KenLM cannot read --lm {path} ({cause}). Check the file.") from error
        self.start: Context = (words.index(START),)
        self._end, self._score = words.index(END), lru_cache(_CACHED)(self._ask_kenlm)
        self._alone = [self._ask_kenlm((), id) for id in range(len(words))]
        spoken = {
            id: word for id, word in enumerate(words) if word not in (UNKNOWN, START, END, *_SPACES[:3])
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
        # After Good and Turing, unknown words are as likely as the rarest known ones are together.
        self._any_unknown = math.log10(min(_MOST_UNKNOWN, (10 ** logs[logs < logs.min() + _AS_RARE]).sum()))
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
        units = [
            unit for text in texts for unit in ("".join(text.split()) if self.of_characters else text.split())
        ]
        return sum(not self.knows(unit) for unit in units) / max(1, len(units))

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


def _read_words(path: Path) -> tuple[list[str], int]:
    """And the order, or a bound on it."""
    if not path.is_file():
        raise UserError(f"--lm {path} does not exist. Check the path.")
    with path.open("rb") as file:
        if file.read(len(_KENLM_MAGIC)) == _KENLM_MAGIC:  # Its words end the file, from <unk> on.
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
                if (start := content.rfind(b"<unk>\0")) < 0:
                    raise UserError(f"--lm {path} was built without its words. Give the ARPA file.")
                return content[start:].decode(errors="replace").split("\0"), HIGHEST_ORDER
        file.seek(0)
        order = 0
        for line in file:
            order += line.startswith(b"ngram ")
            if line.strip() == b"\\1-grams:":
                entries = takewhile(lambda line: not line.startswith(b"\\"), file)
                return [
                    word.decode(errors="replace") for line in entries for word in line.split()[1:2]
                ], order
    raise UserError(
        f"--lm {path} is neither an ARPA file nor a KenLM binary. If it is compressed, unpack it."
    )
