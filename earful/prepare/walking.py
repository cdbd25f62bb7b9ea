"""The files below a folder."""

import os
from pathlib import Path

from earful.prepare.split_names import split_named

_HELD_OUT, _TRAIN, _NO_SPLIT = range(3)


def find_files(root: Path, unlisted: dict[str, str]) -> list[Path]:
    """Follows links, and passes over hidden names. `unlisted` receives the folders that cannot be read.

    Of several ways to one folder, the first is taken, unless a later one says more about its split.
    """

    def note(error: OSError) -> None:
        unlisted[error.filename] = str(error.strerror).lower()

    visited: dict[str, tuple[int, list[Path]]] = {}
    for folder, subfolders, names in os.walk(root, onerror=note, followlinks=True):
        real, rank = os.path.realpath(folder), min(map(_rank, folder.removeprefix(str(root)).split("/")))
        # A link to a folder above would bring in everything beside the corpus.
        is_above = Path(real) in Path(folder).parents
        if is_above or (real in visited and visited[real][0] <= rank):
            subfolders.clear()
            continue
        subfolders[:] = sorted(name for name in subfolders if not name.startswith((".", "__MACOSX")))
        visited[real] = rank, [Path(folder, name) for name in names if name[0] != "."]
    return sorted(file for _, files in visited.values() for file in files)


def _rank(name: str) -> int:
    split = split_named(name)
    return _TRAIN if split.startswith("train") else _HELD_OUT if split else _NO_SPLIT
