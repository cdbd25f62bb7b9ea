"""Lines of text, however they were saved."""

import codecs
import gzip
import io
import logging
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

import charset_normalizer

from earful.errors import UserError

logger = logging.getLogger(__name__)

LONGEST_LINE = 1_000_000
_BLOCK = 2**20
_MARKS = {  # UTF-32's begins with UTF-16's.
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_LEGACY = "cp1251 cp1253 cp1255 cp1256 cp874 cp932 cp949 gb18030 big5 euc_jp koi8_r"
_UNDECODED = re.compile("[\udc80-\udcff\0]")


@dataclass
class TextReader:
    encoding: str | None = None  # For files that are not Unicode; `None` guesses.
    longest_line: int = LONGEST_LINE
    guessed: dict[str, list[Path]] = field(default_factory=dict)  # By encoding, the files read with it.

    def lines(self, path: Path) -> Iterator[tuple[int, str]]:
        """Numbered from 1, without their ends, blank ones included."""
        try:
            encoding = self._encoding_of(path)
            errors = "strict" if encoding.startswith(("utf-16", "utf-32")) else "surrogateescape"
            with io.TextIOWrapper(_open(path), encoding, errors) as file:
                for number, line in enumerate(iter(lambda: file.readline(self.longest_line + 2), ""), 1):
                    if len(line := line.removesuffix("\n")) > self.longest_line:
                        raise UserError(
                            f"{path}, line {number} has more than {self.longest_line:,} characters."
                        )
                    if _UNDECODED.search(line):
                        remedy = (
                            "" if encoding.startswith("utf") else ", or name its encoding with --encoding"
                        )
                        raise UserError(
                            f"{path}, line {number} is not {encoding} text. Save it as UTF-8{remedy}."
                        )
                    yield number, line.lstrip("\ufeff").rstrip("\x1a")  # Joined files have several marks.
        except (EOFError, gzip.BadGzipFile, zlib.error, UnicodeError) as error:
            raise UserError(f"{path} is damaged ({error}). Copy it again.") from error

    def announce_guesses(self) -> None:
        for encoding, paths in self.guessed.items():
            others = f" and {len(paths) - 1} other files" * (len(paths) > 1)
            if not self.encoding:
                logger.warning(
                    f"{paths[0]}{others}: not UTF-8, so the encoding is guessed to be {encoding}. If that is "
                    "wrong, save it as UTF-8, or give `earful prepare` --encoding."
                )

    def _encoding_of(self, path: Path) -> str:
        """charset-normalizer alone misreads cp1252 and short files, so it only tells other scripts apart."""
        with _open(path) as file:
            block = file.read(_BLOCK)
            if encoding := next((name for mark, name in _MARKS.items() if block.startswith(mark)), None):
                return encoding
            if block.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"PAR1")):
                raise UserError(f"{path} is a workbook or an archive, not text. Save it as CSV.")
            even, odd = block[::2].count(0), block[1::2].count(0)
            if max(even, odd) > len(block) / 8 > 2 * min(even, odd):
                return "utf-16-be" if even > odd else "utf-16-le"
            while block.isascii() and b"\n" in block:  # Without a line end, reading will refuse it.
                block = file.read(_BLOCK)
        text = codecs.getincrementaldecoder("utf-8")("replace").decode(block, final=len(block) < _BLOCK)
        # Little of legacy text is valid UTF-8 by chance. A stray byte in UTF-8 is reported with its line.
        invalid, beyond_ascii = text.count("\ufffd"), len(re.findall("[^\0-\x7f]", text))
        if invalid <= beyond_ascii / 4 or (invalid == 1 and beyond_ascii > 1):
            return "utf-8"
        encoding = self.encoding or _guess(block)
        if path not in (paths := self.guessed.setdefault(encoding, []))[-1:]:
            paths.append(path)
        return encoding


def _open(path: Path) -> IO[bytes]:
    return gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")  # type: ignore[return-value]


def _guess(block: bytes) -> str:
    """Latin scripts have a few accents among ASCII letters, too few for statistics. Others have runs."""
    runs = re.findall(rb"[\x80-\xff]+", block)
    if sum(len(run) for run in runs if len(run) > 2) < sum(map(len, runs)) / 3:
        return "cp1252"
    sample = b"\n".join(line for line in block.splitlines() if not line.isascii())
    best = charset_normalizer.from_bytes(sample, cp_isolation=_LEGACY.split(), threshold=0.5).best()
    return best.encoding if best else "cp1252"
