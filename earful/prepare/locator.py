"""Finding the audio that a list names."""

import os
import shlex
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path

from earful.audio.suffixes import AUDIO_SUFFIXES
from earful.errors import UserError

_AUDIO_FOLDERS = ("clips", "wavs", "audio", "audios", "wav")
_PROBES = 200


class Locator:
    """All relative paths of a list start from one folder: the candidate under which most of them exist."""

    def __init__(self, listing: Path, entries: Sequence[str], root: Path | None) -> None:
        home = listing.parent
        nearby = [home, *(home / name for name in _AUDIO_FOLDERS), *home.parents[:2], Path.cwd()]
        words = [word for entry in entries[:: len(entries) // _PROBES + 1] for word in _paths_in(entry)]
        relative = [word for word in words if not word.startswith("/")]
        found = {
            base: [os.path.realpath(path) for word in relative if (path := _existing(base, word))]
            for base in ([root.absolute()] if root else nearby)
        }
        self._base = max(found, key=lambda base: len(found[base]))
        best = found[self._base]
        rivals = [base for base, paths in found.items() if len(paths) == len(best) and paths != best]
        if rivals and self._base != home:  # The list's own folder is where any program would look first.
            raise UserError(
                f"The paths in {listing} may start from {self._base} or from {rivals[0]}. Name the right "
                "folder with --audio-root."
            )

    def locate(self, entry: str) -> str:
        if entry.endswith("|"):
            return f"cd {shlex.quote(str(self._base))} && {entry}"
        return _existing(self._base, entry) or _join(self._base, entry)


def files_in(path: str) -> list[str]:
    """A path that was located, or each word of a command as a file."""
    if not path.endswith("|"):
        return [path]
    folder, _, command = path.partition(" && ")
    return [_join(Path(shlex.split(folder)[1]), word) for word in _paths_in(command) if "\0" not in word]


def _paths_in(entry: str) -> list[str]:
    return [word.strip("'\"") for word in entry.split()] if entry.endswith("|") else [entry]


def _join(base: Path, entry: str) -> str:
    path = os.path.join(base, os.path.expanduser(entry))  # noqa: PTH111, PTH118  pathlib is 10 times slower.
    return os.path.realpath(path) if ".." in path else os.path.normpath(path)


def _existing(base: Path, entry: str) -> str | None:
    paths = (_join(base, spelling) for spelling in _spellings(entry)) if "\0" not in entry else ()
    return next(filter(os.path.isfile, paths), None)


def _spellings(entry: str) -> Iterator[str]:
    """As typed; with Windows' separators; with accents as another system stores them; with an extension."""
    yield entry
    yield (entry := entry.replace("\\", "/"))
    yield from (unicodedata.normalize(form, entry) for form in ("NFC", "NFD") if not entry.isascii())
    if not entry.lower().endswith(AUDIO_SUFFIXES):
        stem = entry.removesuffix(".eaf")  # ELAN names its own file.
        yield from (stem + suffix for suffix in AUDIO_SUFFIXES)
