"""A table of cuts. It is a choice of rows from the memory-mapped index of their manifests."""

import hashlib
import logging
import zlib
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from earful.audio.members import file_of
from earful.audio.reading import Clip, read_audio
from earful.batch import SAMPLE_RATE
from earful.data.columns import Columns, Fill, Writer, open_columns
from earful.data.index import open_index
from earful.data.manifest import Transcribed
from earful.errors import UserError, some_of
from earful.io.identity import digest_of
from earful.text.rule import is_ignored

logger = logging.getLogger(__name__)

_BLOCK, _BLOCKS_HELD = 2**16, 16
_PROBES = 100


class Strings(Sequence[str]):
    """A column whose entries are decoded when they are asked for."""

    def __init__(self, index: Columns, name: str, rows: np.ndarray) -> None:
        self._index = index
        self._name = name
        self._rows = rows
        self._content = index.bytes_of(name)
        self._bounds = index.numbers(f"{name}_bounds")

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, selection: Any) -> Any:
        rows = self._rows[selection]
        if rows.ndim:
            return Strings(self._index, self._name, rows)
        return self._decode(self._bounds[rows], self._bounds[rows + 1])

    def __iter__(self) -> Iterator[str]:
        for starts, ends in self._blocks():
            yield from map(self._decode, starts.tolist(), ends.tolist())

    def joined(self) -> Iterator[bytes]:
        """The entries with a newline between them, in parts. None is decoded."""
        content = np.frombuffer(self._content, np.uint8)
        for number, (starts, ends) in enumerate(self._blocks()):
            sizes = ends - starts + 1  # Each takes the byte before it along, to be overwritten.
            firsts = sizes.cumsum() - sizes
            part = content.take(np.arange(sizes.sum()) + np.repeat(starts - 1 - firsts, sizes))
            part[firsts] = ord("\n")
            yield (part[1:] if number == 0 else part).tobytes()

    @property
    def empty(self) -> np.ndarray:
        return np.concatenate([np.zeros(0, bool), *(starts == ends for starts, ends in self._blocks())])

    def _blocks(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for first in range(0, len(self), _BLOCK):
            rows = self._rows[first : first + _BLOCK]
            yield self._bounds[rows], self._bounds[rows + 1]
            if first // _BLOCK % _BLOCKS_HELD == _BLOCKS_HELD - 1:
                self._index.release()

    def _decode(self, start: int, end: int) -> str:
        return str(self._content[start:end], "utf-8", "surrogatepass")


@dataclass
class CutTable:
    index: Columns
    rows: np.ndarray

    def __post_init__(self) -> None:
        self.ids, self.speakers, self.texts, self.paths = (
            Strings(self.index, name, self.rows) for name in ("id", "speaker", "text", "path")
        )

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, rows: np.ndarray) -> Self:
        return self if rows.dtype == bool and rows.all() else type(self)(self.index, self.rows[rows])

    def numbers(self, name: str) -> np.ndarray:
        """`id_key`, say, or `group_key`, which stands for the speaker or else the recording."""
        numbers = self.index.numbers(name)[self.rows]
        self.index.release()
        return numbers

    def derived(self, title: str, settings: object, fill: Fill) -> Columns:
        """Columns that follow from these cuts and from `settings`, kept if the cuts' own index is."""
        if self.index.path is None:
            return open_columns(None, "", fill, title)
        path = self.index.path.with_name(f"{self.index.path.name}-{digest_of([title, settings])}")
        inputs = digest_of([self.index.layout["inputs"], zlib.crc32(self.rows.data), len(self)])
        return open_columns(path, inputs, fill, title)

    @cached_property
    def samples(self) -> np.ndarray:
        return self.numbers("samples")

    @property
    def automatic(self) -> np.ndarray:
        """Whether each cut's transcript is a recogniser's, and so no reference."""
        return self.numbers("transcript") == Transcribed.AUTOMATIC

    @property
    def scorable(self) -> np.ndarray:
        """Whether each cut has words that a person wrote."""
        return ~self.texts.empty & ~self.automatic

    @property
    def seconds(self) -> float:
        return float(self.samples.sum()) / SAMPLE_RATE

    def describe(self) -> str:
        return f"{len(self):,} cuts, {describe_duration(self.seconds)}"

    def identity(self) -> str:
        """A hash of what decides the epoch plan. It leaves out paths, so a corpus may move."""
        digest = hashlib.sha256()
        for part in self.ids.joined():
            digest.update(part)
        for name in ("channel", "start", "samples"):
            digest.update(self.numbers(name).astype("<i8", copy=False).data)
        return digest.hexdigest()[:16]

    def audio_identity(self) -> str | None:
        """A hash of the audio itself, if the manifests have its checksums."""
        keys = self.numbers("audio_key").astype("<i8")
        return hashlib.sha256(keys.data).hexdigest()[:16] if keys.all() else None

    def transcribed(self, where: str, remedy: str, skips_ignored: bool = True) -> Self:
        """The cuts that have a transcript, and not a mark that says to ignore them. The others are named."""

        def fill(writer: Writer) -> None:
            writer.add("ignored", array("b", map(is_ignored, self.texts)))

        untranscribed = self.texts.empty
        if skips_ignored:
            untranscribed = untranscribed | self.derived("the cuts to ignore", None, fill).numbers(
                "ignored", np.bool_
            )
        if through := self.ids[self.numbers("transcript") == Transcribed.CUT_THROUGH]:
            logger.warning(f"{len(through):,} cuts {where} hold only a part of a supervision.")
        if untranscribed.all():
            raise UserError(f"There are no transcripts {where}. {remedy}")
        if untranscribed.any():
            ids = some_of(self.ids[untranscribed])
            logger.warning(f"These cuts {where} have no transcript, and are left out: {ids}.")
        return self.take(~untranscribed)

    def missing_audio(self) -> str | None:
        """A file that is gone, if most of a sample are, as after a move."""
        tried = list(self.paths[:: len(self) // _PROBES + 1])
        gone = [path for path in tried if not Path(file_of(path)).exists()]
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


def among(keys: np.ndarray, others: np.ndarray) -> np.ndarray:
    """`np.isin`, without its several copies of both."""
    others = np.sort(others)
    return others[others[:-1].searchsorted(keys)] == keys if len(others) else np.zeros(len(keys), bool)


def describe_duration(seconds: float) -> str:
    return f"{seconds / 3600:,.1f} h" if seconds >= 3600 else f"{seconds / 60:.1f} min"
