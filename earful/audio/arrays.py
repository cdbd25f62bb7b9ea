"""Audio that a program has in memory, as clips like those of files."""

from dataclasses import dataclass, field

import numpy as np
import soxr
from torch import Tensor

from earful.audio.inspection import LOUDEST, RATES
from earful.audio.reading import Clip
from earful.batch import SAMPLE_RATE
from earful.errors import UserError


@dataclass(frozen=True, eq=False)
class ArrayClip(Clip):
    audio: np.ndarray = field(kw_only=True, repr=False)  # At 16 kHz.

    def read(self, offset: int = 0, samples: int | None = None) -> np.ndarray:
        return self.audio[self.start + offset :][: self.samples if samples is None else samples].copy()


def clip_of_array(array: np.ndarray | Tensor, rate: int | None, name: str) -> Clip:
    """`name` is for messages."""
    if rate is None:
        raise UserError(f"{name} is an array, so give its sample_rate.")
    if rate not in RATES:
        raise UserError(f"sample_rate must be a whole number from {RATES[0]} to {RATES[-1]}, not {rate!r}.")
    audio = mono_samples(array, name)
    if rate != SAMPLE_RATE:
        audio = soxr.resample(audio, rate, SAMPLE_RATE)[: len(audio) * SAMPLE_RATE // int(rate)]
    return ArrayClip(name, len(audio), audio=audio)


def mono_samples(array: np.ndarray | Tensor, name: str) -> np.ndarray:
    """(samples,) in float32, with a full scale of 1."""
    if isinstance(array, Tensor):
        array = (array.float() if array.is_floating_point() else array).numpy(force=True)
    # Two rows could be two channels or two clips, and libraries differ on which axis has the channels.
    if array.ndim != 1 and not (array.ndim == 2 and 1 in array.shape):
        raise UserError(
            f"{name} has the shape {array.shape}, and must be (samples,). Take the mean of its channels, or "
            "give several clips as a list."
        )
    if array.dtype == np.int16:
        return array.ravel().astype(np.float32) / 2**15
    if array.dtype.kind != "f":
        raise UserError(f"{name} holds {array.dtype}. Give floats from -1 to 1, or int16.")
    peak = np.abs(array).max(initial=0)
    if not np.isfinite(peak):
        raise UserError(f"{name} has NaN or infinite samples.")
    if peak > LOUDEST:
        raise UserError(f"{name} has samples of up to {peak:.5g}. Scale them to lie from -1 to 1.")
    return np.ascontiguousarray(array.ravel(), np.float32)
