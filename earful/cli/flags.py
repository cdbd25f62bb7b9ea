"""Settings as command-line flags."""

import argparse
import typing
from collections.abc import Container, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from earful.errors import UserError, suggestion
from earful.settings import BOOLEANS, Settings, Values, flag, spell

_OPEN_A_MODEL = (
    *("pretrain", "finetune", "bench", "label", "probe", "average", "lm", "decode", "transcribe", "align"),
    *("export", "extract"),
)


class Parser(argparse.ArgumentParser):
    """Returns only the flags that were typed, and turns mistakes into short messages."""

    def __init__(self, command: str, description: str, add_help: bool = True) -> None:
        super().__init__(
            f"earful {command}",
            description=description,
            add_help=False,
            allow_abbrev=False,
            argument_default=argparse.SUPPRESS,
        )
        if add_help:
            self.add_argument("-h", "--help", "--help-all", action="help", help="show the flags")
        if command in _OPEN_A_MODEL:
            self.add_argument(
                "--plugin",
                type=_load_plugins,
                action="extend",
                metavar="FILE.py",
                help="a Python file, module or entry point with an objective, encoder or front end",
            )

    def add_settings(
        self,
        sections: Iterable[type[Settings]],
        defaults: Values | None = None,
        without: Container[str] = (),
        shown: Container[str] | None = None,
    ) -> None:
        """A flag that several sections declare is added once. The help has those `shown`, or else all."""
        for section in sections:
            group = self.add_argument_group(section.__doc__) if shown is None else self
            for name, rules in section.rules().items():
                if flag(name) in self._option_string_actions or name in without:
                    continue
                default = (defaults or {}).get(name, getattr(section, name))
                help = f"{rules.help} (default: {spell(default)})".replace("%", "%%")
                group.add_argument(
                    flag(name),
                    type=partial(_parse, section, name),
                    action="extend" if rules.repeatable else "store",
                    metavar=_placeholder(section, name),
                    help=help if shown is None or name in shown else argparse.SUPPRESS,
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
    values = {*BOOLEANS, "none"}
    return [
        f"{name}=1" if word == name and following.lower() not in values else word
        for word, following in zip(arguments, [*arguments[1:], ""], strict=False)
    ]


def _placeholder(section: type[Settings], name: str) -> str:
    rules, kind = section.rules()[name], section.kind(name)
    if rules.choices:
        return "|".join(map(str, rules.choices))
    if typing.get_origin(kind):
        return "A,B"
    text = {bool: "0|1", int: "N", float: "X", Path: "PATH"}.get(kind, "TEXT")
    return f"auto|{text}" if rules.automatic else text


def _parse(section: type[Settings], name: str, text: str) -> Any:
    try:
        return section.parse(name, text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _load_plugins(text: str) -> list[str]:
    from earful.config.plugins import load_plugin  # Deferred: `earful prepare` needs no model.

    plugins = [] if text == "none" else [text]
    for plugin in plugins:
        try:
            load_plugin(plugin)
        except (TypeError, ValueError) as error:  # argparse would hide these, and where they come from.
            raise RuntimeError(f"The plug-in {plugin} failed.") from error
    return plugins
