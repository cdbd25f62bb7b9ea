"""fairseq's .tsv: a root folder, then on each line a path and perhaps its number of samples."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from earful.text.files import TextReader


class TsvLine(NamedTuple):
    number: int
    path: str
    others: list[str]  # The cells after it.


def read_tsv(path: Path, reader: TextReader) -> tuple[TsvLine, Iterator[TsvLine]]:
    """The root's line, and those of the files. Empty lines do not count."""
    split = ((number, line.strip().split("\t")) for number, line in reader.lines(path) if line.strip())
    lines = (TsvLine(number, first.strip(), others) for number, (first, *others) in split)
    return next(lines, TsvLine(0, "", [])), lines
