"""What a file really holds. Where `read_audio` could not read it as it is, it gets a repaired copy."""

import logging
import tempfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from earful.audio.decoders import Stream, decoding
from earful.audio.reading import ALL_CHANNELS, Clip, UnreadableAudio, mono
from earful.audio.writing import writing_audio
from earful.batch import FRAME_RATE, SAMPLE_RATE
from earful.disk.identity import file_digest
from earful.errors import UserError

logger = logging.getLogger(__name__)

RATES = range(8000, 192_001)
MOST_CHANNELS = 64
WRONG_HEADER, RESCALED = "its header misstates its length", "its samples are on an integer scale"
CUT_OFF = "it was cut off"
_LOUDEST = 8.0  # Lossy codecs overshoot 1 a little. Far beyond that, the floats are on an integer scale.
_INTEGER_SCALES = (2.0**15, 2.0**23, 2.0**31)
_HEADER_SLACK, _MUCH_LOST = 0.01, 0.5  # Seconds


@dataclass(frozen=True)
class AudioFacts:
    path: str  # The file, or its copy.
    rate: int
    frames: int
    channels: int
    checksum: str
    repairs: tuple[str, ...] = ()
    lost_end: bool = False  # So much that a transcript no longer fits.

    @property
    def samples(self) -> int:
        return self.frames * SAMPLE_RATE // self.rate


@dataclass(frozen=True)
class Loudness:
    variance: np.ndarray  # Of each window of the mono signal.
    window: float  # Samples at 16 kHz: about one frame.


def inspect_audio(
    path: str, copy: Path, channel: int = ALL_CHANNELS, must_copy: bool = False
) -> tuple[AudioFacts, Loudness]:
    """Memory holds one block at a time. Raises `UnreadableAudio`."""
    with decoding(path) as stream:
        if stream.rate not in RATES:
            raise UnreadableAudio(f"its rate is outside {RATES[0]} to {RATES[-1]} Hz ({stream.rate} Hz)")
        if stream.channels > MOST_CHANNELS:
            raise UnreadableAudio(f"it has more than {MOST_CHANNELS} channels ({stream.channels})")
        copied = must_copy or not stream.seekable
        frames, peak, crc, loudness = _scan(stream, channel, copy if copied else None)
    # The samples outlast a new container or new tags. A lossy codec's differ from one decoder to the next.
    checksum = f"{crc:08x}" if stream.lossless else str(file_digest(path))[:8]
    facts, gain = AudioFacts(path, stream.rate, frames, stream.channels, checksum), 1.0
    lost = 0 if stream.stated_frames is None else (stream.stated_frames - frames) / stream.rate
    if abs(lost) > _HEADER_SLACK:
        # A header that was never filled in states 0, or the largest number it can.
        facts = replace(facts, repairs=(WRONG_HEADER,), lost_end=_MUCH_LOST < lost < 2**28 / stream.rate)
    if stream.cut_off:
        facts = replace(facts, repairs=(CUT_OFF,), lost_end=True)
    if peak > _LOUDEST:
        scale = next((scale for scale in _INTEGER_SCALES if peak <= 2 * scale), None)
        if scale is None or np.mean(loudness.variance > 1) < 0.02:
            raise UnreadableAudio(f"some of its samples are far beyond full scale ({peak:.3g})")
        facts, gain = replace(facts, repairs=(*facts.repairs, RESCALED)), 1 / scale
    if gain != 1 or (lost > 0 and not copied and stream.trusts_header):
        with decoding(path) as again:
            blocks = (block * np.float32(gain) for block in again.blocks)
            *_, loudness = _scan(replace(again, blocks=blocks), channel, copy)
        copied = True
    return replace(facts, path=str(copy)) if copied else facts, loudness


def _scan(stream: Stream, channel: int, copy: Path | None) -> tuple[int, float, int, Loudness]:
    """The number of frames, their peak, their checksum and their loudness."""
    window = stream.rate // FRAME_RATE
    frames, peak, crc, variances, rest = 0, 0.0, 0, [np.zeros(0, np.float32)], np.zeros(0, np.float32)
    with writing_audio(copy, stream.rate, stream.channels) if copy else nullcontext() as append:
        for block in stream.blocks:
            if not np.isfinite(size := np.abs(block).max(initial=0)):
                raise UnreadableAudio("it has NaN or infinite samples")
            frames, peak, crc = frames + len(block), max(peak, float(size)), zlib.crc32(block.tobytes(), crc)
            rest = np.concatenate([rest, mono(block, channel)])
            whole, rest = np.split(rest, [len(rest) // window * window])
            with np.errstate(over="ignore", invalid="ignore"):
                variances.append(whole.reshape(-1, window).var(1))
            if append:
                append(block)
    return frames, peak, crc, Loudness(np.concatenate(variances), window * SAMPLE_RATE / stream.rate)


@contextmanager
def clips_of(paths: Sequence[str]) -> Iterator[list[Clip]]:
    """Whole files, for a job that takes them without `earful prepare`."""
    with tempfile.TemporaryDirectory(prefix="earful-") as folder:
        clips = []
        for number, path in enumerate(paths):
            try:
                facts, _ = inspect_audio(path, Path(folder, f"{number}.flac"))
            except UnreadableAudio as error:
                raise UserError(f"Cannot read {path}: {error}. Check the file.") from error
            for repair in facts.repairs:
                logger.warning("%s is repaired, as %s.", path, repair)
            clips.append(Clip(facts.path, facts.samples))
        yield clips
