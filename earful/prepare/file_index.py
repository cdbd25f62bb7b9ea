"""Finding audio by as much of its name as a list gives."""

import unicodedata
from collections import defaultdict
from collections.abc import Iterable

from earful.audio.suffixes import AUDIO_SUFFIXES


class FileIndex:
    def __init__(self, paths: Iterable[str]) -> None:
        self._by_stem: dict[str, list[str]] = defaultdict(list)
        for path in paths:
            self._by_stem[_names(path)[-1]].append(path)
        self._by_ending: dict[tuple[str, ...], list[str]] = {}  # Only where stems repeat.
        for namesakes in (paths for paths in self._by_stem.values() if len(paths) > 1):
            for path in namesakes:
                names = _names(path)
                for first in range(len(names) - 1):
                    self._by_ending.setdefault(names[first:], []).append(path)

    def matches(self, entry: str) -> list[str]:
        """The files that have the entry's stem, and the most of its folders."""
        names = _names(entry)
        endings = (self._by_ending.get(names[first:]) for first in range(len(names) - 1))
        return next(filter(None, endings), self._by_stem.get(names[-1], []))

    def find(self, entry: str) -> str | None:
        found = self.matches(entry)
        return found[0] if len(found) == 1 else None


def _names(path: str) -> tuple[str, ...]:
    path = unicodedata.normalize("NFC", path).replace("\\", "/")
    if path.lower().endswith(AUDIO_SUFFIXES):
        path = path.rpartition(".")[0]
    return tuple(path.split("/"))
