"""What a file holds, whatever its path and time."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

from earful.io import atomic

Stamp = tuple[int, int, int]  # A file's size, and the times when its content and its inode last changed.


def digest_of(parts: Iterable[object]) -> str:
    """Of plain values, such as strings, numbers and tuples of them."""
    digest = hashlib.sha256()
    for part in parts:
        digest.update(ascii(part).encode())
    return digest.hexdigest()[:16]


def file_digest(path: Path | str) -> str | None:
    """`None` if there is no such file."""
    if not Path(path).is_file():
        return None
    with atomic.naming(path), Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:24]


def stamp(path: Path | str) -> Stamp | None:
    """While it stays the same, so does the file. A new one proves nothing, and only calls for a look."""
    try:
        status = Path(path).stat()
    except (FileNotFoundError, NotADirectoryError):
        return None
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns
