"""Earful replaces only what it made, and keeps what a run may need."""

import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from earful.errors import UserError
from earful.io import atomic
from earful.io.identity import file_digest
from earful.io.json_lines import append_line, read_lines

EARLIER = "earlier"  # The folder, beside a replaced result, that keeps it for the runs that began with it.
_RECORD = ".earful-files"


def refuse_foreign(path: Path, flag: str, is_ours: Callable[[Path], bool] = lambda path: False) -> None:
    """Call it before `path` is replaced. An empty file has nothing to lose."""
    if path.is_dir() or (path.exists() and path.stat().st_size and not is_ours(path)):
        raise UserError(
            f"{path} was not written by Earful, or was edited. Move it away, or choose another {flag}."
        )


def begins_with(opening: str) -> Callable[[Path], bool]:
    def test(path: Path) -> bool:
        with path.open("rb") as file:
            return file.read(len(opening.encode())) == opening.encode()

    return test


class OwnFiles:
    """For files whose content cannot tell who wrote them, a hidden list of names and hashes does."""

    def __init__(self, folder: Path, flag: str, together: Sequence[str] = (), known: bool = False) -> None:
        """Of files that are written `together`, any intact one vouches for the rest, so damage can be mended.

        They may also be `known` to be ours without the list, which older folders lack.
        """
        self.folder, self._flag = folder, flag
        self._listed = self._read_list()
        self._ours = set(together) if known or any(map(self._is_listed, reversed(together))) else set()

    def check(self, names: Collection[str]) -> None:
        """Refuse now what would fail after the work."""
        self._refuse_foreign(names)
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            with tempfile.TemporaryFile(dir=self.folder) as probe:
                probe.write(b"\n")
        except OSError as error:
            error.filename = str(self.folder)
            raise

    @contextmanager
    def replacing(self, names: Collection[str]) -> Iterator[dict[str, Path]]:
        """As `atomic.replacing_together`, with the scratch paths by name."""
        self.folder.mkdir(parents=True, exist_ok=True)
        with atomic.replacing_together([self.folder / name for name in names]) as scratches:
            yield dict(zip(names, scratches, strict=True))
            self._refuse_foreign(names)
            digests = {name: file_digest(scratch) for name, scratch in zip(names, scratches, strict=True)}
            if not self._listed.issuperset((name, str(digest)) for name, digest in digests.items()):
                append_line(self.folder / _RECORD, digests)
            self._ours.update(names)

    def write(self, contents: Mapping[str, atomic.Content]) -> None:
        with self.replacing(contents) as scratches:
            for name, content in contents.items():
                atomic.fill(scratches[name], content)

    def _refuse_foreign(self, names: Collection[str]) -> None:
        for name in names:
            if name not in self._ours:
                refuse_foreign(self.folder / name, self._flag, lambda path: self._is_listed(path.name))

    def _is_listed(self, name: str) -> bool:
        if not (self.folder / _RECORD).exists() or not (digest := file_digest(self.folder / name)):
            return False
        if (name, digest) not in self._listed:  # Another command may have written it since.
            self._listed = self._read_list()
        return (name, digest) in self._listed

    def _read_list(self) -> set[tuple[str, str]]:
        tables = (line for line in read_lines(self.folder / _RECORD) if isinstance(line, dict))
        return {(name, str(digest)) for table in tables for name, digest in table.items()}
