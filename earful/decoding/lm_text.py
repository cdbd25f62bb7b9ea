"""The sentences of a text file, without the ids or the other columns that it may have."""

import csv
import logging
import re
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from earful.errors import UserError
from earful.text.files import TextReader

logger = logging.getLogger(__name__)

_SAMPLE, _TITLE_LINES = 1000, 20
_NEARLY_ALL = 0.9
_TEXT_COLUMNS = {"text", "sentence", "sentences", "transcript", "transcription"}
_SEPARATORS = "\t|,;"
_TIMED = (".srt", ".vtt", ".ctm", ".stm", ".textgrid", ".eaf")
_QUOTED = r'"(?:[^"]|"")*"'
_COLUMNS = re.compile(r"\t|\S\|\S")
_IDS = (
    re.compile(r"^(?=[^\s|]*(?:[\d_/]|\w-\w))[^\s|]+(?:\s+|$)"),  # As in Kaldi's text.
    re.compile(r"(?:^|\s)\([^\s()]+\)$"),  # As in sclite's trn.
)


class _Header(NamedTuple):
    row: int
    separator: str
    names: list[str]  # In lower case.


def kind_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_sentences(path: Path, reader: TextReader) -> Iterator[str]:
    if kind_of(path) in _TIMED:
        raise UserError(f"{path} has times among its words. Give plain text, with a sentence on each line.")
    lines: Iterator[str] = (line for _, line in reader.lines(path) if line.strip())
    sample = list(islice(lines, _SAMPLE))
    lines = chain(sample, lines)
    try:
        if header := _find_header(sample, is_table=kind_of(path) in (".csv", ".tsv")):
            yield from _column(path, islice(lines, header.row + 1, None), header)
        elif kind_of(path) == ".csv":
            yield from (_only_cell(path, line) for line in lines)
        else:
            yield from _without_ids(path, [line.strip() for line in sample], map(str.strip, lines))
    except csv.Error as error:
        raise UserError(f"{path} is not a sound table ({error}). Check its quotation marks.") from error


def _rows(lines: Iterable[str], separator: str) -> Iterator[list[str]]:
    # Common Voice leaves quotation marks open in its tab-separated lists.
    return csv.reader(
        (f"{line}\n" for line in lines),
        delimiter=separator,
        quoting=csv.QUOTE_MINIMAL if separator in ",;" else csv.QUOTE_NONE,
        skipinitialspace=True,
    )


def _find_header(sample: list[str], is_table: bool) -> _Header | None:
    """A title may be a column's name too, but has fewer cells than the header."""
    found = []
    for row, line in enumerate(sample[:_TITLE_LINES]):
        for separator in [each for each in _SEPARATORS if each in line] or "\t":
            names = [name.strip(' "').lower() for name in next(_rows([line], separator))]
            is_prose = len(names) == 1 or (separator in ",;" and f"{separator} " in line)
            if _TEXT_COLUMNS.intersection(names) and (is_table or not is_prose):
                found.append(_Header(row, separator, names))
    return max(found, key=lambda header: sum(map(bool, header.names)), default=None)


def _column(path: Path, lines: Iterable[str], header: _Header) -> Iterator[str]:
    column = min(map(header.names.index, _TEXT_COLUMNS.intersection(header.names)))
    for cells in _rows(lines, header.separator):
        if any(map(str.strip, cells[len(header.names) :])) or (len(cells) <= column and any(cells)):
            raise UserError(
                f"{path} has {len(header.names)} columns, but {len(cells)} in the row "
                f"{header.separator.join(cells)[:80]!r}. Save it as CSV, with such text in double quotes."
            )
        text = _unquoted(cells[column].strip()) if column < len(cells) else ""
        if text.lower() != header.names[column]:  # Joined files repeat their header.
            yield text


def _unquoted(cell: str) -> str:
    return cell[1:-1].replace('""', '"') if re.fullmatch(_QUOTED, cell) else cell


def _only_cell(path: Path, line: str) -> str:
    cell = line.strip(_SEPARATORS)
    if not re.fullmatch(_QUOTED, cell) and any(separator in cell for separator in _SEPARATORS):
        raise _table(path)
    return _unquoted(cell)


def _without_ids(path: Path, sample: list[str], lines: Iterable[str]) -> Iterator[str]:
    for pattern in _IDS:
        ids = {found[0].strip() for found in map(pattern.search, sample) if found}
        if len(ids) > max(1, _NEARLY_ALL * len(sample)):
            logger.info("The lines of %s have ids, such as %s, which are left out.", path, min(ids))
            sample = [pattern.sub("", line) for line in sample]
            lines = map(partial(pattern.sub, ""), lines)
    if sum(bool(_COLUMNS.search(line)) for line in sample) > _NEARLY_ALL * len(sample):
        raise _table(path)
    yield from lines


def _table(path: Path) -> UserError:
    return UserError(
        f"{path} is a table, and none of its columns is headed text. Add that header, or give plain text, or "
        "the manifest that `earful prepare` makes of it."
    )
