"""What a source is read into, before its audio is checked."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from earful.audio.reading import ALL_CHANNELS

NO_AUDIO = "it is a transcript without audio"
_SPLIT_WORDS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["dev", "val", "valid", "validation", "development"], "dev"),
    **dict.fromkeys(["test", "testing", "eval"], "test"),
}


@dataclass(frozen=True, slots=True)
class Utterance:
    id: str
    path: str  # Absolute. As in Kaldi, a command that prints the audio ends in |.
    split: str = "train"
    speaker: str | None = None
    text: str | None = None
    span: tuple[float, float] | None = None  # Seconds; it may end at infinity. `None` is the whole file.
    channel: int = ALL_CHANNELS
    recording: str | None = None  # `None`: the same as `id`.
    stated_seconds: float | None = None  # The length of the whole file, by the list.
    in_samples: bool = False  # The span counts samples, at the file's own rate.
    language: str | None = None


class Shard(NamedTuple):
    path: Path  # Of Shar's files, the tar of recordings.
    split: str  # Empty if its name does not tell.


@dataclass
class Corpus:
    name: str
    utterances: list[Utterance] = field(default_factory=list)
    rejected: dict[str, str] = field(default_factory=dict)  # path -> reason
    has_lists: bool = False  # Whose relative paths had to be located.
    shards: list[Shard] = field(default_factory=list)  # Their utterances are still to be listed.


def tidy(text: str | None) -> str | None:
    """One spelling of accents and spaces. Case and punctuation stay until training normalises them."""
    return " ".join(unicodedata.normalize("NFC", text or "").split()) or None


def transcript(text: str | None) -> str | None:
    """An empty one says that nothing is said, and `None` that nobody has listened."""
    return None if text is None else tidy(text) or ""


def slug(name: str) -> str:
    return re.sub(r"[\W_]+", "-", unicodedata.normalize("NFC", name)).strip("-")[:60]


def split_named(name: str) -> str | None:
    """`valid_clean` and `clean-dev` both give `dev-clean`. A name with spaces, as of a person, gives none."""
    words = [word for word in re.findall(r"\d+|[^\W\d_]+", name.lower()) if word != "cuts"]
    splits = [word for word in words if word in _SPLIT_WORDS]
    if not splits or " " in name:
        return None
    words.remove(splits[0])
    return "-".join([_SPLIT_WORDS[splits[0]], *words])


def is_plain_split(name: str) -> bool:
    return name.lower() in _SPLIT_WORDS


def name_and_split(source: Path) -> tuple[str, str]:
    """A source named after a split belongs to the corpus of its folder."""
    own = source.name if source.is_dir() else Path(source.name.removesuffix(".gz")).stem
    corpus, _, part = own.partition("_cuts_")
    if part:
        return slug(corpus) or "audio", split_named(part) or "train"
    if split := split_named(own):
        return slug(source.parent.name) or "audio", split
    return slug(own) or "audio", "train"


def ids_of_files(paths: Collection[str], root: Path) -> dict[str, str]:
    """A file's id is its stem. Where stems repeat, it is its path from `root` or, outside that, from the top
    of those files: no id depends on where the corpus lies.
    """
    stems = {path: Path(path).stem for path in paths}
    counts = Counter(stems.values())
    ids = {path: stem if counts[stem] == 1 else path.removeprefix(f"{root}/") for path, stem in stems.items()}
    outside = [path for path, id in ids.items() if id.startswith("/")]
    top = len(os.path.commonprefix(outside).rpartition("/")[0]) + 1  # noqa: RUF071  pathlib is slow.
    return ids | {path: path[top:] for path in outside}
