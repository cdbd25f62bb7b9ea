"""Files of one JSON object per line, which a run appends to until it ends or is killed."""

import json
import os
from pathlib import Path
from typing import Any

Line = dict[str, Any]


def read_lines(path: Path) -> list[Line]:
    """The complete lines. A killed run may have left half of one."""
    lines = []
    for text in path.read_text(errors="replace").splitlines() if path.exists() else []:
        try:
            lines.append(json.loads(text))
        except json.JSONDecodeError:
            continue
    return lines


def append_line(path: Path, line: Line) -> None:
    with path.open("ab+") as file:
        last = os.pread(file.fileno(), 1, max(0, file.tell() - 1))
        file.write(b"\n" * (last not in b"\n") + json.dumps(line).encode() + b"\n")  # After half a line too.
