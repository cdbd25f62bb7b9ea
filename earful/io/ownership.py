"""Who owns a file. Earful replaces only what it wrote, and what nobody has edited since."""

import tempfile
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from earful.errors import UserError
from earful.io import atomic
from earful.io.identity import file_digest
from earful.io.json_lines import append_line, read_lines

EARLIER = "earlier"  # The folder, beside a replaced result, that keeps it for the runs that began with it.
_LIST = ".earful-files"


class OwnFiles:
    """The files that Earful wrote into a folder. A hidden list there has their names and hashes."""

    def __init__(
        self,
        folder: Path,
        flag: str,
        together: Sequence[str] = (),
        unlisted: Callable[[Path], bool] = lambda path: False,
    ) -> None:
        """`flag` is the one that names the folder, for messages.

        Of files that are written `together`, any intact one vouches for the rest, so damage can be mended.
        `unlisted`, from migrations/ownership.py, recognises a file whose name the list has never had.
        """
        self.folder = folder
        self._flag = flag
        self._unlisted = unlisted
        self._digests = self._read_list()
        self._vouched_for = set(together) if any(map(self._is_intact, reversed(together))) else set()

    def is_foreign(self, name: str) -> bool:
        """Whether replacing it would lose someone else's work. An empty file has none to lose."""
        path = self.folder / name
        if path.is_dir():
            return True
        if name in self._vouched_for or not path.exists() or not path.stat().st_size:
            return False
        if self._is_intact(name):
            return False
        self._digests = self._read_list()  # Another command may have written it since.
        return not self._is_intact(name)

    def refuse_foreign(self, names: Collection[str]) -> None:
        for name in names:
            if self.is_foreign(name):
                raise UserError(
                    f"{self.folder / name} was not written by Earful, or was edited. Move it away, or "
                    f"choose another {self._flag}."
                )

    def check(self, names: Collection[str]) -> None:
        """Refuse now what would fail after the work: foreign files, and a folder that cannot be written."""
        self.refuse_foreign(names)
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
        with atomic.replacing_together([self.folder / name for name in names]) as paths:
            scratches = dict(zip(names, paths, strict=True))
            yield scratches
            self.refuse_foreign(names)
            digests = {name: file_digest(scratch) for name, scratch in scratches.items()}
            if any(str(digest) not in self._digests.get(name, ()) for name, digest in digests.items()):
                append_line(self.folder / _LIST, digests)
            self._vouched_for.update(names)

    def write(self, contents: Mapping[str, atomic.Content]) -> None:
        with self.replacing(contents) as scratches:
            for name, content in contents.items():
                atomic.fill(scratches[name], content)

    def _is_intact(self, name: str) -> bool:
        path = self.folder / name
        if not path.is_file():
            return False
        if name not in self._digests:
            return self._unlisted(path)
        return file_digest(path) in self._digests[name]

    def _read_list(self) -> dict[str, set[str]]:
        """Every hash that each name has had, since a write may be killed after it is listed."""
        digests = defaultdict(set)
        for line in read_lines(self.folder / _LIST):
            if isinstance(line, dict):
                for name, digest in line.items():
                    digests[name].add(str(digest))
        return dict(digests)
