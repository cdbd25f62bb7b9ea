"""PATTERN=FACTOR flags, which single out parameters by name."""

import math
from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase

from earful.errors import UserError, some_of


def factors_by_name(flag: str, rules: Sequence[str], names: Collection[str]) -> dict[str, float]:
    """Give each name one factor: that of the last rule whose pattern occurs in it, or else 1."""
    factors = dict.fromkeys(names, 1.0)
    unclaimed = set(names)
    for rule in reversed(rules):
        pattern, factor = _parse(flag, rule)
        matches = {name for name in names if fnmatchcase(name, f"*{pattern}*")}
        if not matches:
            modules = list(dict.fromkeys(".".join(name.split(".")[:2]) for name in names))
            raise UserError(
                f"{flag} {rule} matches no trainable parameter. A pattern is part of a name, with * as a "
                f"wildcard. The names begin with {some_of(modules, 12)}."
            )
        if not matches & unclaimed:
            raise UserError(f"{flag} {rule} has no effect, as later patterns cover it. Put it last.")
        factors |= dict.fromkeys(matches & unclaimed, factor)
        unclaimed -= matches
    return factors


def _parse(flag: str, rule: str) -> tuple[str, float]:
    pattern, _, text = rule.rpartition("=")
    try:
        factor = float(text)
    except ValueError:
        factor = math.nan
    if not pattern or not 0 <= factor < math.inf:
        raise UserError(
            f"{flag} takes PATTERN=FACTOR with a factor of at least 0, as in frontend=0.5; not {rule}."
        )
    return pattern, factor
