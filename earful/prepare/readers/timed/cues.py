"""What the reader of each format gives: tiers of cues.

The readers are our own, as the libraries drop or misread a damaged cue without a word, and name no lines.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from earful.errors import UserError
from earful.text.files import TextReader
from earful.text.rule import UNSPACED_LETTER

LARGEST_FILE = 100_000_000  # Bytes
SLIGHT_OVERLAP = 0.2  # Seconds. So much is a loose boundary, and no second voice.
TOOL_LABEL = re.compile(r"silent|sounding|Sound \d+|SPEAKER_\d+")  # Praat's, Audacity's and pyannote's.


class Cue(NamedTuple):
    start: float  # Seconds
    end: float
    text: str | None  # `None` is speech whose words are not all known.
    line: int  # In its file.
    speaker: str | None = None
    channel: str = ""  # As the file names it.
    begins_turn: bool = False  # Another speaker begins here, who may have no name.
    is_dialogue: bool = False  # It has several speakers, one after another.
    tier: str = ""


@dataclass
class Tier:
    """A format without tiers gives one that has no name."""

    cues: list[Cue] = field(default_factory=list)
    name: str = ""
    kind: str = ""  # The name without the speaker's, as tx of tx@A.
    is_subtitles: bool = False
    automatic: bool = False  # A recogniser wrote it.
    untimed: list[int] = field(default_factory=list)  # The lines of words that have no times.


def lines_of(path: Path, reader: TextReader) -> Iterator[tuple[int, str]]:
    if path.stat().st_size > LARGEST_FILE:
        raise UserError(f"{path} has more than {LARGEST_FILE:,} bytes, the limit for a timed transcript.")
    return reader.lines(path)


def checked(cue: Cue, path: Path) -> Cue:
    if cue.end < cue.start:
        raise UserError(
            f"{path}, line {cue.line}: it ends at {cue.end:g} s, before its start at {cue.start:g} s. "
            "Correct the times."
        )
    return cue


def kind_and_speaker(name: str) -> tuple[str, str | None]:
    """Of a tier named as field linguists do, tx@A, or as the Montreal Forced Aligner does, A - words."""
    if "@" in name.strip("@"):
        kind, _, speaker = name.partition("@")
    else:
        speaker, _, kind = name.rpartition(" - ")
    return kind.strip(), speaker.strip() or None


def joined(texts: list[str]) -> str:
    """With spaces between them, except in a script that has none."""
    parts: list[str] = []
    for text in filter(None, texts):
        if parts and not (UNSPACED_LETTER.match(parts[-1][-1]) and UNSPACED_LETTER.match(text)):
            parts.append(" ")
        parts.append(text)
    return "".join(parts)


def has_words(text: str) -> bool:
    return any(map(str.isalnum, text))
