"""A model's text rule: from a transcript to the words that it learns and is scored on."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from earful.settings import Settings, setting

DEFAULT, AS_WRITTEN = "default", "as-written"
UPPER_CASE = "upper-case"  # No flag chooses it. A model that was trained under it keeps it.
BOUNDARY = "\N{LOWER ONE EIGHTH BLOCK}"  # It begins sentencepiece's words, and ends a word of characters.
TAG = re.compile(r"<[^\s<>](?:[^<>]{0,40}[^\s<>])?>|\[[^][]{1,80}\]")

_JOINERS = "\N{ZERO WIDTH NON-JOINER}\N{ZERO WIDTH JOINER}\N{MONGOLIAN VOWEL SEPARATOR}"
_AT_EDGES_TOO = "'\N{ZERO WIDTH JOINER}\N{HEBREW PUNCTUATION GERESH}"
# Between letters these are spelling, as in well-known, col·legi and ka:ʔ. Elsewhere they are punctuation.
WITHIN_WORDS = (
    "-:\N{MIDDLE DOT}\N{HEBREW PUNCTUATION MAQAF}\N{HEBREW PUNCTUATION GERSHAYIM}"
    f"\N{TIBETAN MARK INTERSYLLABIC TSHEG}{_JOINERS}{_AT_EDGES_TOO}"
)
_VARIANTS = {
    **dict.fromkeys("\N{LEFT SINGLE QUOTATION MARK}\N{RIGHT SINGLE QUOTATION MARK}", "'"),
    **dict.fromkeys("\N{HYPHEN}\N{NON-BREAKING HYPHEN}", "-"),
}
_ARMENIAN_INTONATION = "\u055b\u055c\u055e"  # Written inside the word that it falls on.
_SENTENCE_MARKS = '.,;!?"()…¡¿«»“”„–—。，、！？؟،।'  # noqa: RUF001
_GEORGIAN = range(0x10D0, 0x1100)  # Its capitals are for headlines only.
_FINAL_SIGMA = re.compile(r"(?<=\w)Σ(?!\w)")
_DOTTED_I = re.compile("(?<=[iİ])\u0307+")  # What other programs make of a lower-case İ.
_LOOSE_APOSTROPHE = re.compile(r"(?<![^ '])'+|'+(?![^ '])")
# Thai and Lao, Tibetan, Burmese, Khmer, kana, and Han.
UNSPACED_LETTER = re.compile(
    "[\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U000323af]"
)
_LONGEST_MEAN_WORD, _LONGEST_IN_THOSE_SCRIPTS = 20, 3  # Characters


class _Table(dict[int, str]):
    """For `str.translate`, filled as characters turn up."""

    def __init__(self, convert: Callable[[str], str]) -> None:
        self._convert = convert

    def __missing__(self, code: int) -> str:
        return self.setdefault(code, self._convert(chr(code)))


@dataclass(frozen=True)
class TextRule:
    name: str = DEFAULT
    # The rest shapes the default rule.
    keep: str = ""  # Characters that stay as they are, wherever they stand.
    within: str = WITHIN_WORDS
    capitals: bool = False  # The one case is upper, where a letter has a capital of its own.
    turkic: bool = False  # I is the capital of ı, and İ that of i.

    @classmethod
    def for_texts(cls, texts: Iterable[str]) -> Self:
        """The default rule, in the case and the language of these texts."""
        counts = Counter[str]()
        for text in texts:
            counts.update(TAG.sub("", text))
        upper = sum(count for letter, count in counts.items() if letter.isupper())
        lower = sum(count for letter, count in counts.items() if letter.islower())
        turkic = 5 * (counts["ı"] + counts["İ"]) > counts["i"] + counts["I"]
        return cls(capitals=upper > 9 * lower, turkic=turkic)

    @classmethod
    def for_alphabet(cls, alphabet: Iterable[str]) -> Self:
        """The default rule for a model that exists: it merges or drops none of the model's letters."""
        own = set(alphabet) - {BOUNDARY}
        upper = set(filter(str.isupper, own))
        lower = set(filter(str.islower, own))
        cased = writes_both_cases(own)
        capitals = len(upper) > len(lower) and not cased
        turkic = own >= set("Iİ") if capitals else own >= set("ığş") and len(lower) < 50
        within = "".join(sign for sign in WITHIN_WORDS if sign in own or sign == "'")
        rule = cls(within=within, capitals=capitals, turkic=turkic)
        changed = {c for c in own - {*_SENTENCE_MARKS, *_VARIANTS} if rule.letters(c) != c}
        return replace(rule, keep="".join(sorted(changed - upper if cased else changed)))

    def __call__(self, text: str) -> str:
        if self.name == UPPER_CASE:
            text = self.letters(unicodedata.normalize("NFC", unicodedata.normalize("NFD", text).upper()))
            return " ".join(_LOOSE_APOSTROPHE.sub("", text).split())
        text = unicodedata.normalize("NFC", text)
        if self.name == AS_WRITTEN:
            return " ".join(self.letters(text).split())
        if not self.capitals and "Σ" not in self.keep:
            text = _FINAL_SIGMA.sub("ς", text)
        text = self.letters(self.without_tags(text))
        while (tidier := self._without_punctuation(text)) != text:  # Quotes may hide more of it.
            text = tidier
        return text

    def letters(self, text: str) -> str:
        """The part of the rule that takes one character at a time."""
        return text.translate(self._table)

    def without_tags(self, text: str) -> str:
        """Brackets of which both are kept are letters."""
        return TAG.sub(lambda tag: tag[0] if {tag[0][0], tag[0][-1]} <= set(self.keep) else " ", text)

    @cached_property
    def _table(self) -> _Table:
        return _Table(self._letter)

    def _letter(self, character: str) -> str:
        if character == BOUNDARY or character.isspace():
            return " "
        if self.name == AS_WRITTEN or character in self.keep:
            return character
        category = unicodedata.category(character)
        if self.name == UPPER_CASE:
            if character in "'\N{RIGHT SINGLE QUOTATION MARK}":
                return "'"
            if category[0] in "LMN":
                return character.upper()
            return "" if category == "Cf" else " "
        if category[0] in "LMN":
            return self._in_one_case(character)
        sign = _VARIANTS.get(character, character)
        if sign in self.within + self.keep:
            return sign
        return "" if category == "Cf" or character in _ARMENIAN_INTONATION else " "

    def _in_one_case(self, letter: str) -> str:
        def small(letter: str) -> str:
            return {"İ": "i", "I": "ı" if self.turkic else "i"}.get(letter) or letter.lower()

        lower = small(letter)
        if not self.capitals or ord(lower[0]) in _GEORGIAN:
            return lower
        upper = "İ" if self.turkic and lower == "i" else lower.upper()
        return upper if small(upper) == lower or lower == "ς" else lower

    @cached_property
    def _stray_signs(self) -> re.Pattern[str]:
        def any_of(signs: Iterable[str]) -> str:
            return f"[\0{re.escape(''.join(sign for sign in signs if sign not in self.keep))}]"

        inner = any_of(set(self.within) - set(_AT_EDGES_TOO))
        edge = any_of(_AT_EDGES_TOO)
        doubled = any_of("-:'")
        return re.compile(f"({doubled})\\1+|(?<![^ ])(?:{inner}|{edge}(?![^ ]))|{inner}(?![^ ])")

    def _without_punctuation(self, text: str) -> str:
        text = _DOTTED_I.sub("", self.letters(unicodedata.normalize("NFC", text)))
        words = text.split()
        opened = None
        # An apostrophe at a word's edge is a letter, as in k'i' and 'tis, unless two make a quotation.
        for place, word in enumerate(words if "'" in text and "'" not in self.keep else ()):
            if "'" not in word[1:-1]:
                if word[0] == "'" and word != "'":
                    opened = place
                if word[-1] == "'" and opened is not None:
                    words[opened] = words[opened][1:]
                    words[place] = words[place][:-1]
                    opened = None
        return " ".join(self._stray_signs.sub(" ", " ".join(words)).split())


def is_unspaced(text: str) -> bool:
    """Whether what lies between its spaces is phrases, rather than words."""
    words = text.split()
    letters = sum(map(len, words))
    in_those_scripts = 2 * len(UNSPACED_LETTER.findall(text)) > letters
    return letters > len(words) * (_LONGEST_IN_THOSE_SCRIPTS if in_those_scripts else _LONGEST_MEAN_WORD)


def is_ignored(transcript: str) -> bool:
    """NIST's STM files, and corpora made from them, use this mark for audio that nobody has transcribed."""
    return "ignore_time_segment_in_scoring" in transcript.lower()


def writes_both_cases(alphabet: Iterable[str]) -> bool:
    letters = {c for c in alphabet if c.lower() != c.upper()}
    return 2 * sum(c.swapcase() in letters for c in letters) > len(letters)


@dataclass(frozen=True)
class TextConfig(Settings):
    """Text"""

    text_rule: str | None = setting(
        None,
        "default: one case, without punctuation and tags; none: that of the model, or else default",
        choices=(DEFAULT, AS_WRITTEN),
    )
    keep_signs: str | None = setting(
        None,
        "characters that the default rule leaves as they are, as in '$:'",
        needs=("--text-rule default", lambda settings: settings.text_rule in (None, DEFAULT)),
    )

    def choose_rule(self, default: Callable[[], TextRule], inherited: TextRule | None = None) -> TextRule:
        name = self.text_rule or (inherited.name if inherited and not self.keep_signs else DEFAULT)
        if name != DEFAULT:
            return TextRule(name)
        rule = inherited if inherited and inherited.name == DEFAULT else default()
        return replace(rule, keep="".join(sorted({*rule.keep, *"".join((self.keep_signs or "").split())})))
