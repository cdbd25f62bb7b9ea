"""Tab-separated text: our output, in which a user's text stays one cell, and fairseq's lists."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from earful.text.files import TextReader

_BREAKS = re.compile("[\0-\x1f\x7f-\x9f\u2028\u2029]")
_ACTIVE_IN_SPREADSHEETS = ("=", "+", "-", "@", '"')


def tab_separated(*cells: str) -> str:
    """For programs, without the line's end. Only tabs and line ends change: they are spelt \\t and \\n."""
    return "\t".join(
        _BREAKS.sub(lambda found: found[0].encode("unicode_escape").decode(), cell) for cell in cells
    )


def spreadsheet_row(*cells: str) -> str:
    """The same for a .tsv file, in which a formula gets a ' before it."""
    guarded = (f"'{cell}" if cell.lstrip().startswith(_ACTIVE_IN_SPREADSHEETS) else cell for cell in cells)
    return tab_separated(*guarded)


class TsvLine(NamedTuple):
    number: int
    path: str
    others: list[str]  # The cells after it.


def read_tsv(path: Path, reader: TextReader) -> tuple[TsvLine, Iterator[TsvLine]]:
    """fairseq's list: the line of a root folder, then each file's path and perhaps its number of samples."""
    split = ((number, line.strip().split("\t")) for number, line in reader.lines(path) if line.strip())
    lines = (TsvLine(number, first.strip(), others) for number, (first, *others) in split)
    return next(lines, TsvLine(0, "", [])), lines
