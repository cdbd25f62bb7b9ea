"""What a source is read into, before its audio is checked."""

from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Utterance:
    id: str
    path: Path
    speaker: str | None = None
    text: str | None = None


@dataclass(frozen=True)
class Corpus:
    name: str
    splits: dict[str, list[Utterance]]
    rejected: dict[Path, str] = field(default_factory=dict)  # path -> reason
