"""Settings as command-line flags."""

import argparse
import typing
from collections.abc import Container, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from earful.errors import UserError, suggestion
from earful.settings import Rules, Settings, Values, flag, spell

_BOOLEANS = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}
_EXPECTED = {bool: "0, 1, true or false", int: "a whole number", float: "a number"}


class Parser(argparse.ArgumentParser):
    """Returns only the flags that were typed, and turns mistakes into short messages."""

    def __init__(self, command: str, description: str, add_help: bool = True) -> None:
        super().__init__(
            f"earful {command}",
            description=description,
            add_help=add_help,
            allow_abbrev=False,
            argument_default=argparse.SUPPRESS,
        )

    def add_settings(
        self, sections: Iterable[type[Settings]], defaults: Values | None = None, without: Container[str] = ()
    ) -> None:
        """A flag that several sections declare is added once."""
        for section in sections:
            group = self.add_argument_group(section.__doc__)
            for name, rules in section.rules().items():
                if flag(name) not in self._option_string_actions and name not in without:
                    kind, default = section.kind(name), (defaults or {}).get(name, getattr(section, name))
                    automatic = kind is bool and getattr(section, name) == "auto"
                    group.add_argument(
                        flag(name),
                        *([rules.alias] if rules.alias else []),
                        type=partial(_parse, kind, rules, getattr(section, name)),
                        action="extend" if rules.repeatable else "store",
                        metavar="|".join(rules.choices) or "auto|" * automatic + _placeholder(kind),
                        help=f"{rules.help} (default: {spell(default)})",
                    )

    def given(self, arguments: Sequence[str]) -> Values:
        namespace, unknown = self.parse_known_args(arguments)
        if unknown and unknown[0].startswith("--"):
            typed = unknown[0].partition("=")[0]
            self.error(f"There is no flag {typed}.{suggestion(typed, self._option_string_actions)}")
        if unknown:
            self.error(f"{unknown[0]} belongs to no flag. Separate the items of a list with commas")
        return vars(namespace)

    def error(self, message: str) -> NoReturn:
        message = message.removeprefix("argument ")
        ending = "" if message.endswith((".", "?")) else "."
        raise UserError(f"{message}{ending} See `{self.prog} --help`.")


def with_bare_switch(arguments: Sequence[str], name: str) -> list[str]:
    """Let a boolean flag stand alone, for 1. argparse would take a positional argument for its value."""
    values = {*_BOOLEANS, "none"}
    return [
        f"{name}=1" if word == name and following.lower() not in values else word
        for word, following in zip(arguments, [*arguments[1:], ""], strict=False)
    ]


def _placeholder(kind: Any) -> str:
    return {bool: "0|1", int: "N", float: "X", Path: "PATH"}.get(
        kind, "A,B" if typing.get_origin(kind) else "TEXT"
    )


def _parse(kind: Any, rules: Rules, default: Any, text: str) -> Any:
    if default in (None, "auto") and text.lower() == spell(default):
        return default
    if rules.parse:
        try:
            return rules.parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(f"{error}, not {text!r}") from None
    if typing.get_origin(kind) is tuple:
        return [_parse_one(typing.get_args(kind)[0], item.strip()) for item in text.strip("()[]").split(",")]
    return _parse_one(kind, text)


def _parse_one(kind: Any, text: str) -> Any:
    try:
        if text:
            return _BOOLEANS[text.lower()] if kind is bool else kind(text)
    except (KeyError, ValueError):
        pass
    raise argparse.ArgumentTypeError(f"expected {_EXPECTED.get(kind, 'a value')}, not {text!r}")
