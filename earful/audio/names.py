"""Names for what is made of audio files that come without a manifest."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote


def ids_of_paths(paths: Sequence[str]) -> list[str]:
    """A file's stem, or its path where stems repeat."""
    stems = Counter(Path(path).stem for path in set(paths))
    return [Path(path).stem if stems[Path(path).stem] == 1 else str(Path(path)) for path in paths]


def file_name(id: str, suffix: str) -> str:
    return "".join(quote(letter, safe="") if letter in "/%" else letter for letter in id) + f".{suffix}"
