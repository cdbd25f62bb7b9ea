"""The files below a folder."""

import os
from pathlib import Path


def find_files(root: Path, unlisted: dict[str, str]) -> list[Path]:
    """Follows links, visits each folder once, and passes over hidden names.

    `unlisted` receives the folders that cannot be read, with the reason.
    """

    def note(error: OSError) -> None:
        unlisted[error.filename] = str(error.strerror).lower()

    found, visited = [], set()
    for folder, subfolders, names in os.walk(root, onerror=note, followlinks=True):
        # A link to a folder above would bring in everything beside the corpus.
        if (real := os.path.realpath(folder)) in visited or Path(real) in root.parents:
            subfolders.clear()
            continue
        visited.add(real)
        subfolders[:] = sorted(name for name in subfolders if not name.startswith((".", "__MACOSX")))
        found += [Path(folder, name) for name in names if name[0] != "."]
    return sorted(found)
