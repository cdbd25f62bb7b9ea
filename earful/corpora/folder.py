"""A plain folder of audio, at any depth."""

import os
import re
from collections import Counter
from pathlib import Path

from earful.corpora.corpus import Corpus, Utterance

AUDIO_SUFFIXES = (".wav", ".flac", ".opus", ".ogg", ".mp3", ".sph", ".aiff", ".aif", ".au", ".caf", ".w64")


def find_files(root: Path, suffixes: tuple[str, ...]) -> list[Path]:
    """Follows links, visits each folder once, and passes over hidden names."""
    found, visited = [], set()
    for folder, subfolders, names in os.walk(root, onerror=_raise, followlinks=True):
        if (real := os.path.realpath(folder)) in visited:
            subfolders.clear()
            continue
        visited.add(real)
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        found += [Path(folder, name) for name in names if name.lower().endswith(suffixes) and name[0] != "."]
    return sorted(found)


def _raise(error: OSError) -> None:
    raise error


def read_folder(root: Path) -> Corpus:
    """A file's id is its stem, or its relative path where stems repeat. Its folder is its speaker."""
    paths = find_files(root, AUDIO_SUFFIXES)
    stems = Counter(path.stem for path in paths)
    utterances = []
    for path in paths:
        relative = path.relative_to(root)
        speaker = relative.parts[0] if len(relative.parts) > 1 else None
        utterances.append(
            Utterance(path.stem if stems[path.stem] == 1 else relative.as_posix(), path, speaker)
        )
    return Corpus(re.sub(r"[\W_]+", "-", root.name).strip("-") or "audio", {"train": utterances})
