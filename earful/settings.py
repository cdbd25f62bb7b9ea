"""Settings are frozen dataclasses. Each field is one flag, and one entry in a checkpoint."""

import dataclasses
import math
import operator
import types
import typing
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NoReturn, Self

from earful.errors import UserError

# Bounds on the size of a typed number. Within them, no product or quotient of two settings overflows.
SMALLEST, LARGEST = 1e-30, 1e12
_LARGEST_DIMENSION = 10**6  # Of a model.
AUTO = "auto"
BOOLEANS = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}
_EXPECTED = {bool: "0, 1, true or false", int: "a whole number", float: "a number"}


@dataclass(frozen=True, eq=False)
class Rules:
    """What a setting means and which values it takes."""

    help: str
    at_least: float | None = None
    above: float | None = None
    at_most: float | None = None
    below: float | None = None
    choices: Collection[str | int] = ()
    parse: Callable[[str], Any] | None = None  # For text that the field's type does not explain.
    automatic: bool = False  # It also takes the word auto.
    repeatable: bool = False  # A tuple that grows each time the flag is given.
    architecture: bool = False  # Weights trained with one value mean nothing with another.
    # When the setting has an effect: in words, and as a test on a namespace of all settings.
    needs: tuple[str, Callable[[Any], object]] | None = None

    def is_idle(self, settings: object) -> bool:
        return self.needs is not None and not self.needs[1](settings)

    @property
    def lacking(self) -> str:
        return self.needs[0] if self.needs else ""

    def check(self, name: str, value: object) -> None:
        for item in value if isinstance(value, tuple) else [value]:
            if item is not None and (demand := _unmet_demand(item, self)):
                raise UserError(f"{flag(name)} must be {demand}, not {spell(value)}.")

    def check_size(self, name: str, value: object) -> None:
        """For typed values only, so that whatever a file holds still opens."""
        largest = _LARGEST_DIMENSION if self.architecture else LARGEST
        bounded = self.at_most is not None or self.below is not None
        if isinstance(value, tuple):
            for item in value:
                self.check_size(name, item)
        elif isinstance(value, int | float) and value:
            if abs(value) > largest and not (bounded and value > 0):
                raise UserError(f"{flag(name)} must not exceed {largest:g} in size, as {value} does.")
            if abs(value) < SMALLEST:
                raise UserError(f"{flag(name)} must not be nearer to 0 than {SMALLEST:g}, as {value} is.")


# Settings by name, as flags are parsed and as files store them. Everything else takes the dataclasses.
Values = dict[str, Any]


def setting(default: Any, help: str, **rules: Any) -> Any:
    """Declare a field of a `Settings` class. The keywords are those of `Rules`."""
    return dataclasses.field(default=default, metadata={"rules": Rules(help, **rules)})


def probability(default: float, help: str, **rules: Any) -> Any:
    return setting(default, help, at_least=0, below=1, **rules)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def same(first: object, second: object) -> bool:
    """Whether two values of a setting are equal, in whichever form they were parsed or stored."""
    return plain(first) == plain(second)


def spell(value: Any) -> str:
    """Write a value as one would type it."""
    if isinstance(value, bool):
        return str(int(value))
    if isinstance(value, tuple | list):
        return ",".join(f"({spell(v)})" if isinstance(v, tuple | list) else spell(v) for v in value) or "none"
    return "none" if value in (None, "") else str(value)


@dataclass(frozen=True)
class Settings:
    """Base of all settings. An instance that exists is valid."""

    # The fields that the user has set. In training, those that differ from their defaults.
    typed: frozenset[str] = dataclasses.field(default=frozenset(), kw_only=True, compare=False, repr=False)

    def __post_init__(self) -> None:
        for name, rules in self.rules().items():
            rules.check(name, getattr(self, name))
            if name in self.typed:
                rules.check_size(name, getattr(self, name))
        self.check()

    def check(self) -> None:
        """Raise `UserError` if the fields do not fit together."""

    @classmethod
    def rules(cls) -> dict[str, Rules]:
        return {field.name: field.metadata["rules"] for field in dataclasses.fields(cls) if field.metadata}

    @classmethod
    def defaults(cls) -> Values:
        return {name: getattr(cls, name) for name in cls.rules()}

    @classmethod
    def parse(cls, name: str, value: object) -> Any:
        """A setting from a flag's text, or from a config file's value. Raises `ValueError`."""
        kind, rules, text = cls.kind(name), cls.rules()[name], spell(value)
        is_list = typing.get_origin(kind) is tuple
        if text.lower() == AUTO and rules.automatic:
            return AUTO
        if text.lower() == "none" and value != "":
            if types.NoneType in typing.get_args(_type_hints(cls)[name]):  # type: ignore[arg-type]
                return None
            if getattr(cls, name) == ():
                return []
        if rules.parse:
            try:
                return rules.parse(text)
            except ValueError as error:
                raise ValueError(f"{error}, not {text!r}") from None
        if is_list:
            items = value if isinstance(value, list) else text.strip("()[]").split(",")
            return [_parse_one(typing.get_args(kind)[0], item) for item in items]
        return _parse_one(kind, value)

    @classmethod
    def kind(cls, name: str) -> Any:
        """The type of a field, without its `| None`."""
        hint = _type_hints(cls)[name]  # type: ignore[arg-type]
        return typing.get_args(hint)[0] if isinstance(hint, types.UnionType) else hint

    @classmethod
    def from_values(cls, values: Mapping[str, Any], typed: Collection[str] = ()) -> Self:
        """Pick this class's fields from parsed flags or stored values. Absent ones take their defaults."""
        own = {name: _from_plain(values[name], cls.kind(name)) for name in cls.rules() if name in values}
        return cls(**own, typed=frozenset(own).intersection(typed))

    @classmethod
    def from_flags(cls, given: Mapping[str, Any]) -> Self:
        """As `from_values`, but a flag that would have no effect is refused."""
        settings = cls.from_values(given, typed=given)
        for name, rules in cls.rules().items():
            if name in settings.typed and rules.is_idle(settings):
                refuse_idle(name, rules.lacking)
        return settings

    def refuse(self, names: Iterable[str], lacking: str) -> None:
        """For flags that turn out to be idle only once the inputs are known. Those left at none pass."""
        for name in names:
            if name in self.typed and getattr(self, name) is not None:
                refuse_idle(name, lacking)

    def with_defaults(self, stored: Mapping[str, Any]) -> Self:
        """The fields that were not typed take these values, where there are any."""
        return self.from_values({**stored, **{name: getattr(self, name) for name in self.typed}}, self.typed)

    def to_values(self) -> Values:
        """The fields as JSON holds them."""
        return {name: plain(getattr(self, name)) for name in self.rules()}


@dataclass(frozen=True)
class Tree:
    """Base of the dataclasses whose fields are settings, or trees of them."""

    def parts(self) -> list[Settings]:
        branches = (getattr(self, field.name) for field in dataclasses.fields(self))
        return [part for b in branches if b for part in (b.parts() if isinstance(b, Tree) else [b])]

    def to_values(self) -> Values:
        return {name: value for part in self.parts() for name, value in part.to_values().items()}

    def architecture(self) -> Values:
        """The settings that weights depend on."""
        names = {name for part in self.parts() for name, rules in part.rules().items() if rules.architecture}
        return {name: value for name, value in self.to_values().items() if name in names}


def refuse_idle(name: str, lacking: str) -> NoReturn:
    raise UserError(f"{flag(name)} has no effect here: it needs {lacking}. Leave it out.")


def _parse_one(kind: Any, value: object) -> Any:
    text = value.strip() if isinstance(value, str) and kind is not Path else str(value)
    # TOML's true is no number, and neither a list nor a date is a path.
    fits = isinstance(value, str | int | float) and (kind is bool or not isinstance(value, bool))
    with suppress(KeyError, ValueError):
        if text and fits:
            return BOOLEANS[text.lower()] if kind is bool else kind(text)
    raise ValueError(f"expected {_EXPECTED.get(kind, 'a value')}, not {text!r}")


@cache
def _type_hints(section: type) -> dict[str, Any]:
    return typing.get_type_hints(section)


def _unmet_demand(value: Any, rules: Rules) -> str | None:
    if rules.choices and value not in rules.choices:
        return "one of " + ", ".join(map(str, rules.choices))
    if isinstance(value, float) and not math.isfinite(value):
        return "a finite number"
    for words, holds, bound in (
        ("at least", operator.ge, rules.at_least),
        ("above", operator.gt, rules.above),
        ("at most", operator.le, rules.at_most),
        ("below", operator.lt, rules.below),
    ):
        if bound is not None and not holds(value, bound):
            return f"{words} {bound}"
    return None


def plain(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return [plain(item) for item in value]
    return str(value) if isinstance(value, Path) else value


def _from_plain(value: Any, kind: Any) -> Any:
    if isinstance(value, list | tuple):
        item_kind = next(iter(typing.get_args(kind)), None)
        return tuple(_from_plain(item, item_kind) for item in value)
    return Path(value) if kind is Path and value is not None else value
