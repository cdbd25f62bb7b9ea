"""Praat's TextGrid. Its long and short forms have the same numbers and strings, and the rest is comment."""

import re
from pathlib import Path

from earful.errors import UserError
from earful.prepare.readers.timed.cues import Cue, Tier, checked, kind_and_speaker, lines_of
from earful.text.files import TextReader

_VALUE = re.compile(
    r'"(?P<string>(?:[^"]++|"")*+)"'
    r"|(?<![^\s=])(?P<number>[-+]?(?:\d{1,12}(?:[.,]\d*+)?|\.\d++)(?:[eE][-+]?\d{1,2})?)(?!\S)"
    r"|\[[\d ]{0,12}\]|![^\n]*"
)


class _Values:
    def __init__(self, path: Path, reader: TextReader) -> None:
        self.path = path
        self.text = "\n".join(line for _, line in lines_of(path, reader))
        self.found = (match for match in _VALUE.finditer(self.text) if match.lastgroup)
        self.line, self.position = 1, 0  # Of the last value.

    def take(self, kind: str | None) -> str:
        """`kind` is string or number, or `None` for the end of the file."""
        match = next(self.found, None)
        position = match.start() if match else len(self.text)
        self.line += self.text.count("\n", self.position, position)
        self.position = position
        if (match and match.lastgroup) != kind:
            expected = f"a {kind}" if kind else "the end of the file"
            found = repr(match[0][:40]) if match else "the end of the file"
            raise self.error(f"expected {expected}, and found {found}")
        return match[kind] if match and kind else ""

    def string(self) -> str:
        return self.take("string").replace('""', '"')

    def number(self) -> float:
        return float(self.take("number").replace(",", "."))

    def error(self, cause: str) -> UserError:
        return UserError(f"{self.path}, line {self.line}: {cause}. Save it from Praat as a text file.")


def read_textgrid(path: Path, reader: TextReader) -> list[Tier]:
    """Its interval tiers, without their empty intervals."""
    values = _Values(path, reader)
    if not values.text.strip():
        return []
    if not values.string().startswith("ooTextFile") or values.string() != "TextGrid":
        raise values.error("this is not the header of a TextGrid")
    values.number(), values.number()
    tiers = []
    for _ in range(0 if "<absent>" in values.text[:200] else int(values.number())):
        has_intervals = values.string() == "IntervalTier"
        name = values.string().strip()
        kind, speaker = kind_and_speaker(name)
        values.number(), values.number()
        cues = []
        for _ in range(int(values.number())):
            start = max(0.0, values.number())
            end = max(0.0, values.number()) if has_intervals else start
            text = values.string()
            if text.strip():
                cues.append(checked(Cue(start, end, text, values.line, speaker), path))
        if has_intervals:
            tiers.append(Tier(cues, name, kind))
    values.take(None)
    return tiers
