"""Mistakes in declaring settings and defaults, which would otherwise go unnoticed. They fail the import."""

from collections.abc import Iterable, Sequence
from itertools import combinations

from earful.config.components import COMPONENTS
from earful.config.presets import PRESETS
from earful.config.situation import OTHER_WORDS
from earful.defaults import Default
from earful.errors import UserError, suggestion
from earful.settings import Settings, flag


def check_names(common: Sequence[type[Settings]]) -> None:
    """Flags and checkpoints have one name for each setting, so no two parts of a run may declare the same.

    Components of one kind never meet in a run. They may share a name, for values of the same type.
    """
    groups = [[section] for section in common]
    groups += [[component.settings for component in table.values()] for table in COMPONENTS.values()]
    declared = [
        (spelling, rules, section.kind(name), section, number)
        for number, group in enumerate(groups)
        for section in group
        for name, rules in section.rules().items()
        for spelling in filter(None, (flag(name), rules.alias))
    ]
    for (spelling, rules, kind, section, group), other in combinations(declared, 2):
        inherited = rules is other[1]
        if spelling == other[0] and not inherited and (group, kind) != (other[4], other[2]):
            raise TypeError(
                f"{section.__name__} and {other[3].__name__} both declare {spelling}. Rename one."
            )


def check_defaults(table: Iterable[Default], common: Sequence[type[Settings]]) -> None:
    """Each entry must be able to take effect."""
    alternatives = [set(PRESETS), *map(set, COMPONENTS.values())]
    known = {*OTHER_WORDS, *(word for words in alternatives for word in words)}
    for entry in table:
        for word in sorted(frozenset().union(*entry.terms) - known):
            raise ValueError(f"{entry}: {word} is no preset or component.{suggestion(word, known)}")
        # Of each kind, what the condition leaves possible.
        possible = [words.intersection(*(t for t in entry.terms if t <= words)) for words in alternatives]
        if not all(possible):
            raise ValueError(f"{entry} can never hold. Write a|b for either.")
        chosen = zip(COMPONENTS.values(), possible[1:], strict=True)
        sections = [*common, *(table[name].settings for table, names in chosen for name in names)]
        owners = {name: section for section in sections for name in section.rules()}
        for name in sorted({*entry.settings, *entry.yields_to} - owners.keys()):
            raise ValueError(f"{entry}: no such run has a setting {name}.{suggestion(name, owners)}")
        try:
            for name, value in entry.settings.items():
                owners[name].rules()[name].check(name, value)
        except UserError as error:
            raise ValueError(f"{entry}: {error}") from None
