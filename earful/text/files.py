"""Lines of text. A file is UTF-8, or what its byte order mark or --encoding names: nothing is guessed."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from earful.errors import UserError

LONGEST_LINE = 1_000_000
_MARKS = {  # UTF-32's begins with UTF-16's.
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
WORKBOOKS = (".xlsx", ".xls", ".ods", ".numbers")
# No text has a NUL. It stands in for what cannot be decoded, so that the refusal can name the line.
codecs.register_error("nul", lambda error: ("\0", error.end))


@dataclass
class TextReader:
    encoding: str | None = None  # The value of --encoding, in a command that has that flag.
    longest_line: int = LONGEST_LINE
    files_read: int = 0

    def __post_init__(self) -> None:
        try:
            "".encode(self.encoding or "utf-8")
        except LookupError:
            raise UserError(f"--encoding {self.encoding} is unknown. Give one such as cp1252.") from None

    def lines(self, path: Path) -> Iterator[tuple[int, str]]:
        """Numbered from 1, without their ends, blank ones included."""
        if path.suffix.lower() in WORKBOOKS:
            raise UserError(f"{path} is a workbook, not text. Save it as CSV, in UTF-8.")
        try:
            with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
                yield from self.lines_of(file, str(path))  # type: ignore[arg-type]
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise UserError(f"{path} is damaged ({error}). Copy it again.") from error

    def lines_of(self, file: IO[bytes], name: str) -> Iterator[tuple[int, str]]:
        self.files_read += 1
        buffered = io.BufferedReader(file)  # type: ignore[type-var]
        marked = (encoding for mark, encoding in _MARKS.items() if buffered.peek(4).startswith(mark))
        encoding = next(marked, self.encoding or "utf-8")
        text = io.TextIOWrapper(buffered, encoding, "nul")
        for number, line in enumerate(iter(lambda: text.readline(self.longest_line + 2), ""), 1):
            if "\0" in line:
                remedy = ", or name its encoding with --encoding" if self.encoding else ""
                raise UserError(f"{name}, line {number} is not {encoding} text. Save it as UTF-8{remedy}.")
            line = line.removesuffix("\n")
            if len(line) > self.longest_line:
                raise UserError(f"{name}, line {number} has more than {self.longest_line:,} characters.")
            yield number, line.lstrip("\ufeff").rstrip("\x1a")  # Joined files have several marks.
