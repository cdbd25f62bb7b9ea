"""What takes minutes and gigabytes to work out for millions of cuts, as a memory-mapped file.

The file holds each column, then its layout and a checksum. Deleting it costs only time.
"""

import io
import json
import logging
import mmap
import os
import shutil
import tempfile
import zlib
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, cast

import numpy as np

from earful.io import atomic, locks
from earful.io.identity import digest_of, stamp
from earful.io.journal import Journal

logger = logging.getLogger(__name__)

_LAYOUT_BYTES, _CHECKSUM_BYTES = 1024, 4
_BLOCK = 2**20
_ALWAYS_VERIFIED = 2**28  # Bytes. A larger file is read through only when it may have changed.


@dataclass(frozen=True)
class Columns:
    content: mmap.mmap | bytes
    layout: dict[str, Any]  # name -> (first byte, bytes); "inputs" stands for what it was made from.
    path: Path | None = None

    def bytes_of(self, name: str) -> memoryview:
        first, size = self.layout[name]
        return memoryview(self.content)[first : first + size]

    def numbers(self, name: str, dtype: Any = np.int64) -> np.ndarray:
        return np.frombuffer(self.bytes_of(name), dtype)

    def value(self, name: str) -> Any:
        return json.loads(bytes(self.bytes_of(name)))

    def release(self) -> None:
        """After a pass over a column. Its pages stay in the system's cache, but leave this process."""
        if isinstance(self.content, mmap.mmap):
            self.content.madvise(mmap.MADV_DONTNEED)


class Writer:
    def __init__(self, file: IO[bytes], scratch: Callable[[], IO[bytes]]) -> None:
        self.scratch = scratch  # Opens a file for a column that grows, until the writing ends.
        self.layout: dict[str, Any] = {}
        self._file = file

    def add(self, name: str, content: Any) -> None:
        """A buffer of numbers, one of the scratch files, or a dictionary that JSON can hold."""
        file = self._file
        file.write(bytes(-file.tell() % 8))
        first = file.tell()
        if isinstance(content, io.IOBase):
            content.seek(0)
            shutil.copyfileobj(cast("IO[bytes]", content), file)
        else:
            file.write(json.dumps(content).encode() if isinstance(content, dict) else content)
        self.layout[name] = first, file.tell() - first


Fill = Callable[[Writer], None]


def open_columns(path: Path | None, inputs: str, fill: Fill, title: str) -> Columns:
    """They are kept in `path` until `inputs` changes. Without one, they are in memory."""
    if path is None:
        buffer = io.BytesIO()
        _write(buffer, inputs, fill, io.BytesIO)
        return _columns_of(buffer.getvalue())
    try:
        return _open_kept(path, inputs, fill, title)
    except OSError as error:
        logger.warning("The index of %s cannot be kept (%s), so each start builds it.", title, error)
    with atomic.naming(tempfile.gettempdir()), tempfile.TemporaryFile() as file:
        _write(file, inputs, fill, tempfile.TemporaryFile)
        return _columns_of(_map(file))


def _open_kept(path: Path, inputs: str, fill: Fill, title: str) -> Columns:
    def current() -> Columns | None:
        with suppress(FileNotFoundError, ValueError), path.open("rb") as file:
            columns = _columns_of(_map(file), path)
            if columns.layout["inputs"] == inputs and _is_intact(file, path):
                return columns
        return None

    if columns := current():
        return columns
    with locks.file_lock(path.with_suffix(".lock")):  # One rank builds it, and the others find it built.
        if columns := current():
            return columns
        logger.info("Indexing %s, once.", title)
        with atomic.replacing(path) as scratch, scratch.open("w+b") as file:
            _write(file, inputs, fill, lambda: tempfile.TemporaryFile(dir=path.parent))  # noqa: SIM115
            return _columns_of(_map(file), path)


def _is_intact(file: IO[bytes], path: Path) -> bool:
    size = file.seek(0, os.SEEK_END)
    journal = Journal(path.with_suffix(".verified"))
    key = digest_of([stamp(path)])
    if size > _ALWAYS_VERIFIED and journal.finished([key]):
        return True
    intact = _checksum(file, size - _CHECKSUM_BYTES) == file.read()
    if intact and size > _ALWAYS_VERIFIED:
        with suppress(OSError):  # It only saves time.
            journal.finish(key)
    return intact


def _checksum(file: IO[bytes], size: int) -> bytes:
    """Of the first `size` bytes, which it leaves the file after."""
    file.seek(0)
    crc = 0
    for first in range(0, size, _BLOCK):
        crc = zlib.crc32(file.read(min(_BLOCK, size - first)), crc)
    return crc.to_bytes(_CHECKSUM_BYTES)


def _map(file: IO[bytes]) -> mmap.mmap:
    file.flush()
    return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def _columns_of(content: mmap.mmap | bytes, path: Path | None = None) -> Columns:
    layout = json.loads(content[-_LAYOUT_BYTES - _CHECKSUM_BYTES : -_CHECKSUM_BYTES])
    if not isinstance(layout, dict) or "inputs" not in layout:
        raise ValueError("it has no layout")
    return Columns(content, layout, path)


def _write(file: IO[bytes], inputs: str, fill: Fill, scratch: Callable[[], IO[bytes]]) -> None:
    with ExitStack() as stack:
        writer = Writer(file, lambda: stack.enter_context(scratch()))
        fill(writer)
    file.write(json.dumps(writer.layout | {"inputs": inputs}).encode().ljust(_LAYOUT_BYTES))
    file.write(_checksum(file, file.tell()))
