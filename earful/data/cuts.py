"""A selection of cuts, as columns."""

import hashlib
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from earful.audio.reading import Clip, read_audio
from earful.batch import SAMPLE_RATE
from earful.data.index import Index, encoded, open_index
from earful.data.manifest import Transcribed
from earful.errors import UserError, some_of

logger = logging.getLogger(__name__)

_BLOCK = 2**16
_PROBES = 100


class Strings(Sequence[str]):
    """A column whose entries are decoded when they are asked for."""

    def __init__(self, content: memoryview, bounds: np.ndarray, rows: np.ndarray) -> None:
        self._content, self._bounds, self._rows = content, bounds, rows

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, selection: Any) -> Any:
        rows = self._rows[selection]
        if rows.ndim:
            return Strings(self._content, self._bounds, rows)
        return self._decode(self._bounds[rows], self._bounds[rows + 1])

    def __iter__(self) -> Iterator[str]:
        for first in range(0, len(self), _BLOCK):
            rows = self._rows[first : first + _BLOCK]
            yield from map(self._decode, self._bounds[rows].tolist(), self._bounds[rows + 1].tolist())

    @property
    def empty(self) -> np.ndarray:
        return self._bounds[self._rows] == self._bounds[self._rows + 1]

    def _decode(self, start: int, end: int) -> str:
        return str(self._content[start:end], "utf-8", "surrogatepass")


@dataclass
class CutTable:
    index: Index
    rows: np.ndarray

    def __post_init__(self) -> None:
        self.ids, self.speakers, self.texts, self.paths = (
            Strings(*self.index.strings(name), self.rows) for name in ("id", "speaker", "text", "path")
        )

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, rows: np.ndarray) -> Self:
        return type(self)(self.index, self.rows[rows])

    def numbers(self, name: str) -> np.ndarray:
        """`id_key`, say, or `group_key`, which stands for the speaker or else the recording."""
        return self.index.numbers(name)[self.rows]

    @cached_property
    def samples(self) -> np.ndarray:
        return self.numbers("samples")

    @property
    def seconds(self) -> float:
        return float(self.samples.sum()) / SAMPLE_RATE

    def describe(self) -> str:
        return f"{len(self):,} cuts, {describe_duration(self.seconds)}"

    def identity(self) -> str:
        """A hash of what decides the epoch plan. It leaves out paths, so a corpus may move."""
        digest = hashlib.sha256()
        for first in range(0, len(self), _BLOCK):
            digest.update(encoded("\n" * bool(first) + "\n".join(self.ids[first : first + _BLOCK])))
        for column in (self.numbers("channel"), self.numbers("start"), self.samples):
            digest.update(column.astype("<i8").data)
        return digest.hexdigest()[:16]

    def audio_identity(self) -> str | None:
        """A hash of the audio itself, if the manifests have its checksums."""
        keys = self.numbers("audio_key").astype("<i8")
        return hashlib.sha256(keys.data).hexdigest()[:16] if keys.all() else None

    def transcribed(self, where: str, remedy: str, with_text: bool = False) -> Self:
        """The cuts that have a transcript, which may be empty unless `with_text`. The others are named."""
        kinds = self.numbers("transcript")
        bare = self.texts.empty if with_text else kinds != Transcribed.YES
        if through := self.ids[kinds == Transcribed.CUT_THROUGH]:
            logger.warning(f"{len(through):,} cuts {where} hold only a part of a supervision.")
        if bare.all():
            raise UserError(f"There are no transcripts {where}. {remedy}")
        if bare.any():
            logger.warning(
                f"These cuts {where} have no transcript, and are left out: {some_of(self.ids[bare])}."
            )
        return self.take(~bare)

    def missing_audio(self) -> str | None:
        """A file that is gone, if most of a sample are, as after a move."""
        tried = list(self.paths[:: len(self) // _PROBES + 1])
        gone = [path for path in tried if not Path(path).exists()]
        return gone[0] if 2 * len(gone) > len(tried) else None

    def clip(self, row: int) -> Clip:
        start, channel = (int(self.index.numbers(name)[self.rows[row]]) for name in ("start", "channel"))
        return Clip(self.paths[row], int(self.samples[row]), start, channel)

    def audio(self, row: int, offset: int = 0, samples: int | None = None) -> np.ndarray:
        clip = self.clip(row)
        samples = clip.samples - offset if samples is None else samples
        return read_audio(clip.path, clip.start + offset, samples, clip.channel)


def read_cuts(manifests: Sequence[Path]) -> CutTable:
    """Sorted by id. A cut that several manifests list is kept once."""
    index = open_index(manifests)
    return CutTable(index, index.numbers("order"))


def describe_duration(seconds: float) -> str:
    return f"{seconds / 3600:,.1f} h" if seconds >= 3600 else f"{seconds / 60:.1f} min"
