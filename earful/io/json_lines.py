"""Reading JSON that may be damaged, and files of one JSON value per line, which a job appends to."""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from earful.io import atomic

Line = dict[str, Any]


def parse_json(text: str | bytes) -> Any:
    """Raises `ValueError` for all bad text."""
    try:
        return json.loads(text)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def read_json(path: Path) -> Any:
    """`None` if the file is absent, or is not JSON."""
    try:
        return parse_json(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None


def fits(value: object, **kinds: type | tuple[type, ...]) -> bool:
    """Whether it is an object that has these keys, with values of these types."""
    return isinstance(value, dict) and all(isinstance(value.get(key), kind) for key, kind in kinds.items())


def read_lines(path: Path) -> Iterator[Any]:
    """The complete lines. A killed job may have left half of one."""
    with suppress(FileNotFoundError, NotADirectoryError), atomic.naming(path), path.open("rb") as lines:
        for text in lines:
            with suppress(ValueError):
                yield parse_json(text)


def append_line(path: Path, line: object) -> None:
    with atomic.naming(path), path.open("ab+") as file:
        last = os.pread(file.fileno(), 1, max(0, file.tell() - 1))
        start = b"" if last in (b"", b"\n") else b"\n"  # A killed job may have left half a line.
        file.write(start + json.dumps(line).encode() + b"\n")
