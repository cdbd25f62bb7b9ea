"""Defaults that hold under a condition. Presets and objectives are tables of them."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Self


@dataclass(frozen=True)
class Default:
    terms: tuple[frozenset[str], ...]  # A word of each must be true of the run.
    settings: Mapping[str, object]
    yields_to: frozenset[str] = frozenset()  # Settings whose flags, if typed, turn the whole entry off.

    def unless_typed(self, *names: str) -> Self:
        return replace(self, yields_to=frozenset(names))

    def only(self, word: str) -> Self:
        return replace(self, terms=(frozenset([word]), *self.terms))

    def __str__(self) -> str:
        return f'when("{" ".join("|".join(sorted(term)) for term in self.terms)}")'


def when(condition: str, /, **settings: object) -> Default:
    """`condition` names a preset and components, as in "tiny|small fbank". `a|b` is either."""
    return Default(tuple(frozenset(term.split("|")) for term in condition.split()), settings)


def matching(table: Iterable[Default], words: Collection[str], typed: Collection[str]) -> dict[str, object]:
    """Later entries override earlier ones."""
    found: dict[str, object] = {}
    for entry in table:
        if all(term.intersection(words) for term in entry.terms) and entry.yields_to.isdisjoint(typed):
            found |= entry.settings
    return found
