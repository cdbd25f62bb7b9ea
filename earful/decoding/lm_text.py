"""The sentences of a text file, without the ids or the other columns that it may have."""

import csv
import logging
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from earful.data.split_rule import is_certain, is_held_out, split_named
from earful.errors import UserError
from earful.io.json_lines import parse_json
from earful.text.files import TextReader

logger = logging.getLogger(__name__)

_SAMPLE, _TITLE_LINES = 1000, 20
_NEARLY_ALL = 0.9
# Of several such columns, the first in this list is read.
_TEXT_COLUMNS = (
    *("text", "sentence", "sentences", "transcript", "transcription"),
    *("normalized_text", "text_normalized", "raw_text", "raw_transcription", "text_original"),
)
_SPLIT_COLUMNS = ("split", "data_split", "split_name", "subset", "set", "partition")
_TRUE = ("1", "1.0", "true", "yes", "y", "x")
_SEPARATORS = "\t|,;"
_TIMED = (".srt", ".vtt", ".ctm", ".stm", ".textgrid", ".eaf")
_JSON = (".jsonl", ".json")
_LONGEST_CUT = 10**9  # Characters. A cut may have the supervisions of many hours.
_QUOTED = r'"(?:[^"]|"")*"'
_COLUMNS = re.compile(r"\t|\S\|\S")
_IDS = (
    re.compile(r"^(?=[^\s|]*(?:[\d_/]|\w-\w))[^\s|]+(?:\s+|$)"),  # As in Kaldi's text.
    re.compile(r"(?:^|\s)\([^\s()]+\)$"),  # As in sclite's trn.
)


class Sentence(NamedTuple):
    text: str
    is_held_out: bool = False  # Its row says that it is for dev or test.


class _Header(NamedTuple):
    row: int
    separator: str
    names: list[str]  # In lower case.


def _suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def is_manifest(path: Path) -> bool:
    """Whether it holds lhotse's cuts, and not the JSON lines of another toolkit."""
    if _suffix_of(path) not in _JSON:
        return False
    if not path.is_file():
        return True  # The reader of manifests then says what is wrong.
    reader = TextReader("latin-1", _LONGEST_CUT)  # Any bytes pass, as only a key is sought.
    first = next((line for _, line in reader.lines(path) if line.strip()), None)
    return first is None or '"supervisions"' in first


def read_sentences(path: Path, reader: TextReader) -> Iterator[Sentence]:
    if _suffix_of(path) in _JSON:
        yield from _json_rows(path, reader)
        return
    if _suffix_of(path) in _TIMED:
        raise UserError(f"{path} has times among its words. Give plain text, with a sentence on each line.")
    lines: Iterator[str] = (line for _, line in reader.lines(path) if line.strip())
    sample = list(islice(lines, _SAMPLE))
    lines = chain(sample, lines)
    try:
        if header := _find_header(sample, is_table=_suffix_of(path) in (".csv", ".tsv")):
            yield from _column(path, islice(lines, header.row + 1, None), header)
        elif _suffix_of(path) == ".csv":
            yield from (Sentence(_only_cell(path, line)) for line in lines)
        else:
            yield from map(
                Sentence, _without_ids(path, [line.strip() for line in sample], map(str.strip, lines))
            )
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
            if _text_column(names) and (is_table or not is_prose):
                found.append(_Header(row, separator, names))
    return max(found, key=lambda header: sum(map(bool, header.names)), default=None)


def _text_column(names: Collection[str]) -> str:
    return next((name for name in _TEXT_COLUMNS if name in names), "")


def _json_rows(path: Path, reader: TextReader) -> Iterator[Sentence]:
    for number, line in reader.lines(path):
        if not line.strip():
            continue
        row = {}
        with suppress(ValueError, AttributeError):
            row = {name.lower(): value for name, value in parse_json(line).items()}
        column = _text_column(row)
        if not column:
            raise UserError(
                f"{path}, line {number} is no JSON object with a text. Give the manifest that "
                "`earful prepare` makes of this file."
            )
        if isinstance(row[column], str):  # A missing one may be null, or NaN.
            yield Sentence(row[column], _is_held_out(row.items()))


def _is_held_out(row: Iterable[tuple[str, object]]) -> bool:
    return any(_marks_held_out(name, str(cell).strip()) for name, cell in row if name not in _TEXT_COLUMNS)


@lru_cache(4096)
def _marks_held_out(column: str, cell: str) -> bool:
    """As split=dev and is_test=1 do, and a cell such as test or test/a.wav in any column."""
    if column in _SPLIT_COLUMNS:
        return is_held_out(split_named(cell, expected=True))
    if is_held_out(split_named(column, expected=True)):
        return cell.lower() in _TRUE
    splits = [split_named(name) for name in re.split(r"[/\\]", cell) if is_certain(name)]
    return bool(splits) and is_held_out(splits[-1])


def _column(path: Path, lines: Iterable[str], header: _Header) -> Iterator[Sentence]:
    column = header.names.index(_text_column(header.names))
    for cells in _rows(lines, header.separator):
        if any(map(str.strip, cells[len(header.names) :])) or (len(cells) <= column and any(cells)):
            raise UserError(
                f"{path} has {len(header.names)} columns, but {len(cells)} in the row "
                f"{header.separator.join(cells)[:80]!r}. Save it as CSV, with such text in double quotes."
            )
        text = _unquoted(cells[column].strip()) if column < len(cells) else ""
        if text.lower() != header.names[column]:  # Joined files repeat their header.
            yield Sentence(text, _is_held_out(zip(header.names, cells, strict=False)))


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
