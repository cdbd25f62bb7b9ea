"""The rows of a CSV, TSV or JSON Lines file, by column name."""

import csv
import json
import logging
import re
from bisect import bisect
from collections.abc import Iterator
from itertools import accumulate, chain, dropwhile, islice
from pathlib import Path
from typing import Any

from earful.audio.names import AUDIO_SUFFIXES
from earful.errors import UserError, some_of
from earful.prepare.readers.columns import NAMES, assign_roles, names_audio, roles_among
from earful.text.files import LONGEST_LINE

logger = logging.getLogger(__name__)

Line = tuple[int, str]
Row = tuple[int, dict[str, Any]]  # Its line, and its values by column name.

_SEPARATORS = "\t,;|"
_LINES_ABOVE_HEADER = 50
_DECODER = json.JSONDecoder()
_OPENING = re.compile(r"[^][,\s]")  # Of a JSON value, within an array or not.
_AUDIO_NAME = re.compile(rf"\S({'|'.join(map(re.escape, AUDIO_SUFFIXES))})\s*([\"{_SEPARATORS}]|$)", re.I)
_FLEURS_ROW = re.compile(r"\d+\t\S+\.wav(\t[^\t]*){3}\t\d+\t[A-Z]+")
_FLEURS_HEADER = "sentence_number\tpath\traw_transcription\ttext\tletters\tsamples\tgender"


def read_rows(path: Path, lines: Iterator[Line]) -> Iterator[Row]:
    filled = dropwhile(lambda line: _is_comment(line[1]), (line for line in lines if line[1].strip()))
    head = list(islice(filled, _LINES_ABOVE_HEADER))
    if not head:
        raise UserError(f"{path} is empty.")
    if re.match(r"\s*(\{|\[\s*(\{|$))", head[0][1]):
        return _json_rows(path, chain(head, filled))
    # A title may hold a column's name too, but not as many of them as the header does.
    candidates = []
    for place, (_, line) in enumerate(head):
        for separator in _SEPARATORS:
            roles = roles_among(_cells(line, separator) or [])
            if names_audio(roles) and not _AUDIO_NAME.search(line):
                candidates.append((len(roles), place, separator if separator in line else "\t"))
    suffixes = any(_AUDIO_NAME.search(line) for _, line in head)
    if candidates:
        _, place, separator = max(candidates, key=lambda found: (*found[:2], found[2] in head[found[1]][1]))
        return _table_rows(path, head[place], chain(head[place + 1 :], filled), separator, suffixes)
    if path.name == "metadata.csv" and _is_lj_speech(head):
        return _table_rows(path, (0, "path|raw_transcription|text"), chain(head, filled), "|", suffixes)
    if all(_FLEURS_ROW.fullmatch(line.strip()) for _, line in head):
        return _table_rows(path, (0, _FLEURS_HEADER), chain(head, filled), "\t", suffixes)
    if all(line.strip().strip('"').lower().endswith(AUDIO_SUFFIXES) for _, line in head):
        return ((number, {"path": line.strip().strip('"')}) for number, line in chain(head, filled))
    raise UserError(
        f"{path}, line {head[0][0]}: no header names a column of audio files. Begin the list with one, such "
        f"as path,text. That column may be called {', '.join(NAMES['path'].split()[:4])}."
    )


def _is_lj_speech(head: list[Line]) -> bool:
    """An id, its text, and that text normalised. Other lists of three columns have a speaker there."""
    rows = [[set(re.findall(r"\w+", cell.lower())) for cell in line.split("|")] for _, line in head]
    if any(len(row) != 3 for row in rows):
        return False
    return 2 * sum(bool(raw & normalised) for _, raw, normalised in rows) >= len(rows)


def _is_comment(line: str) -> bool:
    return (
        line.startswith(("#", "//", "```")) and not _AUDIO_NAME.search(line) and not re.match("#[,;\t]", line)
    )


def _cells(record: str, separator: str) -> list[str] | None:
    """`None` if its quotes are not those of CSV."""
    if '"' not in record:
        return [cell.strip() for cell in record.split(separator)]
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_LINE))
    for text in (record, re.sub(rf'" +(?={re.escape(separator)}|$)', '"', record)):
        try:
            cells = next(csv.reader([text], delimiter=separator, skipinitialspace=True, strict=True))
            return [cell.strip() for cell in cells]
        except csv.Error:
            continue
    return None


def _table_rows(
    path: Path, header: Line, lines: Iterator[Line], separator: str, suffixes: bool
) -> Iterator[Row]:
    names = _cells(header[1], separator) or []
    while not names[-1]:
        names.pop()
    try:
        assign_roles(tuple(names))
    except UserError as error:
        raise UserError(f"{path}, line {header[0]}: {error}") from None
    short = []
    for number, record in _records(path, lines, separator, len(names), suffixes):
        # Common Voice's quotes are part of the text, and need not pair up.
        cells = _cells(record, separator)
        literal = [cell.strip() for cell in record.split(separator)]
        if cells is None or (separator == "\t" and len(cells) < len(names) == len(literal)):
            cells = literal
        if any(cells[len(names) :]):
            raise UserError(
                f"{path}, line {number} has {len(cells)} cells, and the header {len(names)}. Put a cell that "
                f"contains {separator!r} in double quotes."
            )
        if any(cells) and cells[: len(names)] != names:
            if len(cells) < len(names):
                short.append(number)
            yield number, dict(zip(names, chain(cells, [""] * len(names)), strict=False))
    if short:
        logger.warning(
            "%s, line %s: too few cells, so the last columns are taken as empty.", path, some_of(short)
        )


def _records(path: Path, lines: Iterator[Line], separator: str, width: int, suffixes: bool) -> Iterator[Line]:
    """A quoted cell may span lines, but a stray quote does not swallow what looks like the next row.

    `suffixes` tells whether the list's paths have them.
    """

    def is_row(text: str) -> bool:
        return text.count(separator) >= width - 1 and (not suffixes or bool(_AUDIO_NAME.search(text)))

    first = size = 0
    record: list[str] = []
    for number, line in lines:
        if not record and _is_comment(line) and line.count(separator) < max(1, width - 1):
            continue
        if record and is_row(line) and is_row("\n".join(record)):
            yield first, "\n".join(record)
            record = []
        elif record and size > LONGEST_LINE:
            raise UserError(f"{path}, line {first} opens a quote that is never closed.")
        if record:
            size += 1 + len(line)
            text = f'"{line}'  # Inside a quote, a line reads as if it opened that quote itself.
        else:
            first = number
            size = len(line)
            text = line
        record.append(line)
        if _cells(text, separator) is not None or _cells(text + '"', separator) is None:
            yield first, "\n".join(record)
            record = []
    if record:
        yield first, "\n".join(record)


def _json_rows(path: Path, lines: Iterator[Line]) -> Iterator[Row]:
    """JSON Lines are read line by line. Where an object spans lines, the rest is read at once."""
    lines = (line for line in lines if not _is_comment(line[1]))
    for line in lines:
        try:
            rows = _json_objects(path, [line])
        except UserError:
            rows = _json_objects(path, [line, *lines])
        yield from rows


def _json_objects(path: Path, lines: list[Line]) -> list[Row]:
    text = "\n".join(line for _, line in lines)
    ends = list(accumulate(len(line) + 1 for _, line in lines))
    rows = []
    position = 0
    while opening := _OPENING.search(text, position):
        number, _ = lines[bisect(ends, opening.start())]
        try:
            row, position = _DECODER.raw_decode(text, opening.start())
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", "it is nested too deeply")
            raise UserError(f"{path}, line {number} is not valid JSON: {cause}.") from None
        if not isinstance(row, dict):
            raise UserError(f"{path}, line {number} is not a JSON object.")
        rows.append((number, row))
    return rows
