"""Audio inside a shard. Its address stands wherever a path can: docs/formats.md has the two forms."""

import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

from earful.errors import optional_package

_ADDRESS = re.compile(r"(.*\.(?i:tar|parquet))#(?:bytes=(\d+)\+(\d+)|row=(\d+)\.(\d+),(.+))", re.S)
_MOST_COPIED = 2**23  # Bytes. Of a longer recording, a crop is too small a part.


class ByteRange(NamedTuple):
    file: str
    first: int
    size: int

    def __str__(self) -> str:
        return f"{self.file}#bytes={self.first}+{self.size}"


class ParquetCell(NamedTuple):
    """A clip of a compressed Parquet file. Stored manifests may have such addresses; new ones have none."""

    file: str
    group: int
    row: int
    column: str


def member_at(path: str) -> ByteRange | ParquetCell | None:
    parts = _ADDRESS.fullmatch(path) if "#" in path else None
    if not parts:
        return None
    if parts[2]:
        return ByteRange(parts[1], int(parts[2]), int(parts[3]))
    return ParquetCell(parts[1], int(parts[4]), int(parts[5]), parts[6])


def file_of(path: str) -> str:
    member = member_at(path)
    return member.file if member else path


@contextmanager
def reading(path: str) -> Iterator[IO[bytes]]:
    """A file or a member. No shard stays open afterwards. Damage is an `OSError` or a `ValueError`."""
    member = member_at(path)
    if isinstance(member, ParquetCell):
        yield io.BytesIO(_read_cell(member))
    elif member:
        with io.FileIO(member.file) as shard:
            yield io.BufferedReader(_Window(shard.fileno(), member))
    else:
        with Path(path).open("rb") as file:
            yield file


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
        with reading(path) as file:
            yield file


def size_of(file: IO[bytes]) -> int:
    """Leaves it at its start."""
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    return size


def parquet_library() -> Any:
    return optional_package("pyarrow.parquet", "parquet", "Reading Parquet")


def _read_cell(cell: ParquetCell) -> bytes:
    with Path(cell.file).open("rb") as file:
        try:
            parquet = parquet_library().ParquetFile(file)
            table = parquet.read_row_group(cell.group, [f"{cell.column}.bytes"], use_threads=False)
            return table.flatten().column(0)[cell.row].as_py() or b""
        except IndexError as error:
            raise ValueError("its row is gone") from error


class _Window(io.RawIOBase):
    """A range of an open file, as a file of its own."""

    def __init__(self, descriptor: int, member: ByteRange) -> None:
        self._descriptor = descriptor
        self._member = member
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._member.size}
        self._position = max(0, origins[whence] + offset)
        return self._position

    def readinto(self, buffer: Any) -> int:
        wanted = memoryview(buffer)[: max(0, self._member.size - self._position)]
        count = os.preadv(self._descriptor, [wanted], self._member.first + self._position)
        self._position += count
        return count
