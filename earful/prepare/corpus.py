"""What a source is read into, before its audio is checked."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from earful.audio.reading import ALL_CHANNELS
from earful.prepare.splits import SplitRule
from earful.text.files import TextReader

NO_AUDIO = "it is a transcript without audio"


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
    member: str = ""  # Its name in its shard.
    stated_split: str = ""  # What its shard's column of splits holds.


class Shard(NamedTuple):
    path: Path  # Of Shar's files, the tar of recordings.
    split: str  # Empty if its name does not tell.


@dataclass(frozen=True)
class Reading:
    """What the flags say about reading sources."""

    text: TextReader = field(default_factory=TextReader)
    audio_root: Path | None = None
    splits: SplitRule = field(default_factory=SplitRule)
    said: set[object] = field(default_factory=set)  # What need not be said again of a further list.


@dataclass
class Corpus:
    name: str
    utterances: list[Utterance] = field(default_factory=list)
    rejected: dict[str, str] = field(default_factory=dict)  # path -> reason
    has_lists: bool = False  # Whose relative paths had to be located.
    shards: list[Shard] = field(default_factory=list)  # Their utterances are still to be listed.
    languages: dict[str, str] = field(default_factory=dict)  # Of shards, by their paths.
    members: list[Utterance] = field(default_factory=list)  # What lists say of the clips in the shards.
    only_members: bool = False  # The source is such a list, and not the shards.
    unlisted: list[Utterance] = field(default_factory=list)  # Audio that its list or segments leave out.
    rule: SplitRule | None = None  # For the splits of those clips.

    @property
    def splits(self) -> set[str]:
        return {row.split for row in self.utterances} | {shard.split for shard in self.shards}


def join(name: str, parts: Iterable[Corpus]) -> Corpus:
    corpus, parts = Corpus(name or "audio"), list(parts)
    sharded = [part for part in parts if part.shards]
    corpus.only_members = bool(sharded) and all(part.only_members for part in sharded)
    for part in parts:
        corpus.utterances += part.utterances
        corpus.shards += part.shards
        corpus.members += part.members
        corpus.unlisted += part.unlisted
        corpus.languages |= part.languages
        corpus.rejected |= part.rejected
        corpus.has_lists |= part.has_lists
        corpus.rule = corpus.rule or part.rule
    return corpus


def tidy(text: str | None) -> str | None:
    """One spelling of accents and spaces. Case and punctuation stay until training normalises them."""
    return " ".join(unicodedata.normalize("NFC", text or "").split()) or None


def transcript(text: str | None) -> str | None:
    """An empty one says that nothing is said, and `None` that nobody has listened."""
    return None if text is None else tidy(text) or ""


def slug(name: str) -> str:
    return re.sub(r"[\W_]+", "-", unicodedata.normalize("NFC", name)).strip("-")[:60]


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
