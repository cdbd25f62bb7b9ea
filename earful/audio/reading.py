"""Reading any stretch of an audio file as 16 kHz mono."""

import math
import os
from dataclasses import dataclass

import numpy as np
import soundfile
import soxr

from earful.audio.members import decoder_input, file_of
from earful.batch import SAMPLE_RATE
from earful.errors import UserError

ALL_CHANNELS = -1  # Their mean.
_ROUNDING_SLACK = 16  # Samples by which a manifest's rounded duration may overstate a file's.
_FILTER_MARGIN = 0.02  # Seconds read on either side, so that resampling has no edge effect.


class UnreadableAudio(Exception):
    """The message is the reason, without the path."""


@dataclass(frozen=True)
class Clip:
    """A stretch of a file, for jobs that cannot go on without it."""

    path: str
    samples: int
    start: int = 0
    channel: int = ALL_CHANNELS

    def read(self, offset: int = 0, samples: int | None = None) -> np.ndarray:
        try:
            return read_audio(
                self.path, self.start + offset, self.samples if samples is None else samples, self.channel
            )
        except UnreadableAudio as error:
            raise UserError(
                f"Cannot read {self.path}: {error}. Restore the file, or leave it out."
            ) from error


def read_audio(
    path: str, start: int = 0, samples: int | None = None, channel: int = ALL_CHANNELS
) -> np.ndarray:
    """Return `samples` samples from `start`, both counted at 16 kHz. `None` reads to the end."""
    try:
        with decoder_input(path) as source, soundfile.SoundFile(source) as file:
            if samples is None:
                samples = file.frames * SAMPLE_RATE // file.samplerate - start
            audio = _read_window(file, start, samples, channel)
    except (soundfile.LibsndfileError, OSError, ValueError, MemoryError) as error:
        raise decoding_failure(path, error) from error
    if len(audio) < samples - _ROUNDING_SLACK:
        raise UnreadableAudio(
            f"the audio ends before {(start + samples) / SAMPLE_RATE:.2f} s, its stated length"
        )
    if not np.isfinite(audio).all():
        raise UnreadableAudio("it has NaN or infinite samples")
    return np.pad(audio, (0, samples - len(audio))) if len(audio) < samples else audio


def _read_window(file: soundfile.SoundFile, start: int, samples: int, channel: int) -> np.ndarray:
    # The two rates share an instant once per period, and a window must begin on one.
    periods_per_second = math.gcd(file.samplerate, SAMPLE_RATE)
    period_in, period_out = file.samplerate // periods_per_second, SAMPLE_RATE // periods_per_second
    margin = 0 if file.samplerate == SAMPLE_RATE else math.ceil(_FILTER_MARGIN * periods_per_second)
    first = max(0, start // period_out - margin)
    last = math.ceil((start + samples) / period_out) + margin
    if first:
        file.seek(min(first * period_in, file.frames))
    audio = mono(file.read((last - first) * period_in, dtype="float32", always_2d=True), channel)
    if margin and len(audio):
        audio = soxr.resample(audio, file.samplerate, SAMPLE_RATE)
    return audio[start - first * period_out :][:samples]


def mono(block: np.ndarray, channel: int) -> np.ndarray:
    """(samples, channels) -> (samples,)"""
    channels = block.shape[1]
    if channel >= channels:
        raise UnreadableAudio(f"it has no channel {channel}")
    if channel == ALL_CHANNELS and channels > 1:
        return block @ np.full(channels, 1 / channels, block.dtype)  # Far faster than `mean` along this axis.
    return block[:, max(channel, 0)]


def decoding_failure(path: str, error: Exception) -> UnreadableAudio:
    try:
        os.close(os.open(file_of(path), os.O_RDONLY))
    except OSError as cause:  # libsndfile calls all of these "System error".
        return UnreadableAudio(str(cause.strerror).lower())
    return UnreadableAudio(f"it cannot be decoded ({getattr(error, 'error_string', str(error)).strip(' .')})")
