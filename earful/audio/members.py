"""Audio inside a shard. Its address stands wherever a path can: docs/formats.md has the two forms."""

import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import IO, Any, NamedTuple

from earful.errors import optional_package
from earful.io.identity import stamp

_ADDRESS = re.compile(r"(.*\.(?i:tar|parquet))#(?:bytes=(\d+)\+(\d+)|row=(\d+)\.(\d+),(.+))", re.S)
_MOST_COPIED = 2**23  # Bytes. Of a longer recording, a crop is too small a part.


class ByteRange(NamedTuple):
    file: str
    first: int
    size: int

    def __str__(self) -> str:
        return f"{self.file}#bytes={self.first}+{self.size}"


class ParquetCell(NamedTuple):
    """Of a compressed Parquet file. To read it is to read its whole row group."""

    file: str
    group: int
    row: int
    column: str

    def __str__(self) -> str:
        return f"{self.file}#row={self.group}.{self.row},{self.column}"


def member_at(path: str) -> ByteRange | ParquetCell | None:
    if "#" not in path or not (parts := _ADDRESS.fullmatch(path)):
        return None
    if parts[2]:
        return ByteRange(parts[1], int(parts[2]), int(parts[3]))
    return ParquetCell(parts[1], int(parts[4]), int(parts[5]), parts[6])


def file_of(path: str) -> str:
    return member.file if (member := member_at(path)) else path


@contextmanager
def reading(path: str, in_order: bool = True) -> Iterator[IO[bytes]]:
    """A file or a member. No shard stays open afterwards. Damage is an `OSError` or a `ValueError`."""
    member = member_at(path)
    if isinstance(member, ParquetCell):
        read = _recent_row_group if in_order else _row_group
        cells = read(member.file, stamp(member.file), member.group, member.column)
        if member.row >= len(cells):
            raise ValueError("its row is gone")
        yield io.BytesIO(cells[member.row].as_py() or b"")
    else:
        with Path(file_of(path)).open("rb", buffering=0 if member else -1) as file:
            yield io.BufferedReader(_Window(file.fileno(), member)) if member else file


@contextmanager
def decoder_input(path: str) -> Iterator[Any]:
    """For soundfile. With a Python file it waits for the GIL at every block, and with a descriptor not."""
    member = member_at(path)
    if member is None:
        yield os.fsencode(path)
    elif isinstance(member, ByteRange) and member.size <= _MOST_COPIED and hasattr(os, "memfd_create"):
        with io.FileIO(member.file) as shard, io.FileIO(os.memfd_create("audio"), "r+") as copy:
            os.sendfile(copy.fileno(), shard.fileno(), member.first, member.size)
            copy.seek(0)
            yield os.dup(copy.fileno())  # libsndfile closes it, also where it fails.
    else:
        with reading(path, in_order=False) as file:
            yield file


def size_of(file: IO[bytes]) -> int:
    """Leaves it at its start."""
    return file.seek(0, os.SEEK_END) - file.seek(0)


def parquet_library() -> Any:
    return optional_package("pyarrow.parquet", "parquet", "Reading Parquet")


def _row_group(file: str, state: object, group: int, column: str) -> Any:
    parquet = parquet_library()
    with Path(file).open("rb") as source:
        try:
            table = parquet.ParquetFile(source).read_row_group(group, [f"{column}.bytes"], use_threads=False)
            return table.flatten().column(0)
        except (OSError, IndexError) as error:  # pyarrow's errors about damage have no errno.
            if getattr(error, "errno", None):
                raise
            raise ValueError(" ".join(str(error).split())) from error


_recent_row_group = lru_cache(maxsize=2)(_row_group)


class _Window(io.RawIOBase):
    def __init__(self, descriptor: int, stretch: ByteRange) -> None:
        self._descriptor, self._stretch, self._place = descriptor, stretch, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._place = max(0, offset + (0, self._place, self._stretch.size)[whence])
        return self._place

    def readinto(self, buffer: Any) -> int:
        wanted = memoryview(buffer)[: max(0, self._stretch.size - self._place)]
        count = os.preadv(self._descriptor, [wanted], self._stretch.first + self._place)
        self._place += count
        return count
