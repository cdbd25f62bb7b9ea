"""The one rule under which every model's words are compared with the references."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import ClassVar, Self

from earful.text.rule import AS_WRITTEN, WITHIN_WORDS, TextRule

_HYPHENS = "-\N{HEBREW PUNCTUATION MAQAF}"
_MINUS_SIGNS = "\N{MINUS SIGN}\N{EN DASH}\N{HYPHEN}\N{NON-BREAKING HYPHEN}"
_CURRENCIES = "$¢-¥\u20a0-\u20c0"
_THIN_SPACES = "\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}"
_NUMBER = re.compile(
    rf"""
    (?: (?<![^\s(=:"“«]) [{_CURRENCIES}]? [-+±{_MINUS_SIGNS}]? [{_CURRENCIES}]? \.? | [{_CURRENCIES}] )?
    \d+
    (?: [.,:/'\u2019\u066b\u066c\u2044] \d+ | [{_THIN_SPACES}] \d{{3}} (?!\d) | e[-+] \d+ )*
    (?: \s? [%‰\u066a\uff05°{_CURRENCIES}] (?!\d) )?
    """,
    re.VERBOSE,
)
_PLAIN_SIGNS = str.maketrans(dict.fromkeys(_MINUS_SIGNS, "-") | {"\u2019": "'", "\uff05": "%"})
_PLACEHOLDER = re.compile("[0-9]{8}")


@dataclass(frozen=True)
class ScoringRule:
    name: ClassVar[str] = "earful-1"  # Raise the number with any change that could alter a score.
    _text_rule: TextRule

    @classmethod
    def for_references(cls, references: Iterable[str]) -> Self:
        """They give it its case, and tell Turkish. No model has a say."""
        within = "".join(sign for sign in WITHIN_WORDS if sign not in _HYPHENS)
        return cls(replace(TextRule.for_texts(references), within=within))

    def __call__(self, text: str) -> str:
        return keeping_numbers(self._text_rule, text)


def keeping_numbers(rule: TextRule, text: str) -> str:
    """What the rule makes of the text, except that -3.5% and 1,000 stay as they are."""
    if rule.name == AS_WRITTEN:
        return rule(text)
    numbers: list[str] = []

    def set_aside(found: re.Match[str]) -> str:
        numbers.append("".join(found[0].split()).translate(_PLAIN_SIGNS))
        return f"{len(numbers) - 1:08}"

    ruled = rule(_NUMBER.sub(set_aside, rule.without_tags(text)))
    return _PLACEHOLDER.sub(lambda found: numbers[int(found[0])], ruled)
