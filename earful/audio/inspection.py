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
from earful.errors import UserError
from earful.io.identity import digest_of, file_digest

logger = logging.getLogger(__name__)

RATES = range(8000, 192_001)
MOST_CHANNELS = 64
WRONG_HEADER = "its header misstates its length"
RESCALED = "its samples are on an integer scale"
CUT_OFF = "it was cut off"
CANCELLING = "its channels cancel each other, so only the loudest is used"
LOUDEST = 8.0  # Lossy codecs overshoot 1 a little. Far beyond that, the floats are on an integer scale.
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


@dataclass(frozen=True)
class _Scan:
    frames: int
    peak: float
    crc: int
    loudness: Loudness
    products: np.ndarray  # (channels, channels): the sums of products of the centred samples.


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
        scan = _scan(stream, channel, copy if copied else None)
    # The samples outlast a new container or new tags. A lossy codec's differ from one decoder to the next.
    checksum = f"{scan.crc:08x}" if stream.lossless else str(file_digest(path))[:8]
    facts = AudioFacts(path, stream.rate, scan.frames, stream.channels, checksum)
    lost = 0 if stream.stated_frames is None else (stream.stated_frames - scan.frames) / stream.rate
    if abs(lost) > _HEADER_SLACK:
        # A header that was never filled in states 0, or the largest number it can.
        facts = replace(facts, repairs=(WRONG_HEADER,), lost_end=_MUCH_LOST < lost < 2**28 / stream.rate)
    if stream.cut_off:
        facts = replace(facts, repairs=(CUT_OFF,), lost_end=True)
    gain = _gain_for(scan)
    kept = slice(None)
    if gain != 1:
        facts = replace(facts, repairs=(*facts.repairs, RESCALED))
    if channel == ALL_CHANNELS and _channels_cancel(scan.products):
        loudest = int(scan.products.diagonal().argmax())
        kept = slice(loudest, loudest + 1)
        checksum = digest_of([checksum, loudest])[:8]
        facts = replace(facts, channels=1, checksum=checksum, repairs=(*facts.repairs, CANCELLING))
    if gain != 1 or facts.channels < stream.channels or (lost > 0 and not copied and stream.trusts_header):
        with decoding(path) as again:
            blocks = (block[:, kept] * np.float32(gain) for block in again.blocks)
            scan = _scan(replace(again, channels=facts.channels, blocks=blocks), channel, copy)
        copied = True
    return replace(facts, path=str(copy) if copied else path), scan.loudness


def _gain_for(scan: _Scan) -> float:
    if scan.peak <= LOUDEST:
        return 1.0
    scale = next((scale for scale in _INTEGER_SCALES if scan.peak <= 2 * scale), None)
    if scale is None or np.mean(scan.loudness.variance > 1) < 0.02:
        raise UnreadableAudio(f"some of its samples are far beyond full scale ({scan.peak:.3g})")
    return 1 / scale


def _channels_cancel(products: np.ndarray) -> bool:
    """As where a cable has its wires swapped: their sum has under half the power of unrelated channels'."""
    return bool(products.sum() < products.trace() / 2)


def _scan(stream: Stream, channel: int, copy: Path | None) -> _Scan:
    window = stream.rate // FRAME_RATE
    frames = crc = 0
    peak = 0.0
    variances = [np.zeros(0, np.float32)]
    rest = np.zeros(0, np.float32)  # The samples that fill no window yet.
    products = np.zeros((stream.channels, stream.channels))
    with writing_audio(copy, stream.rate, stream.channels) if copy else nullcontext() as append:
        for block in stream.blocks:
            size = np.abs(block).max(initial=0)
            if not np.isfinite(size):
                raise UnreadableAudio("it has NaN or infinite samples")
            frames += len(block)
            peak = max(peak, float(size))
            crc = zlib.crc32(block.tobytes(), crc)
            rest = np.concatenate([rest, mono(block, channel)])
            whole, rest = np.split(rest, [len(rest) // window * window])
            with np.errstate(over="ignore", invalid="ignore"):
                variances.append(whole.reshape(-1, window).var(1))
                if stream.channels > 1 and len(block):
                    sums = np.ones(len(block), np.float32) @ block
                    products += block.T @ block - np.outer(sums, sums) / len(block)
            if append:
                append(block)
    loudness = Loudness(np.concatenate(variances), window * SAMPLE_RATE / stream.rate)
    return _Scan(frames, peak, crc, loudness, products)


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
