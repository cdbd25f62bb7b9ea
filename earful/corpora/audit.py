"""Decoding a whole file once, so that a bad one is found now and not days into training."""

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import soundfile

from earful.batch import SAMPLE_RATE
from earful.data.audio import UnreadableAudio, decoding_failure
from earful.data.splits import SHORTEST_CLIP

_BLOCK_FRAMES = 2**20
_LOUDEST = 8.0  # Lossy codecs overshoot 1 a little. Far beyond that, the floats are on an integer scale.


@dataclass(frozen=True)
class AudioFacts:
    rate: int
    frames: int
    channels: int


def audit(path: Path) -> AudioFacts:
    """Raises `UnreadableAudio` with the reason why the file is unfit for training."""
    frames, peak = 0, 0.0
    try:
        with soundfile.SoundFile(os.fsencode(path)) as file:
            while len(block := file.read(_BLOCK_FRAMES, dtype="float32")):
                if not np.isfinite(block).all():
                    raise UnreadableAudio("it has NaN or infinite samples")
                frames, peak = frames + len(block), max(peak, float(np.abs(block).max()))
            facts = AudioFacts(file.samplerate, frames, file.channels)
    except soundfile.LibsndfileError as error:
        raise decoding_failure(str(path), error) from error
    if frames * SAMPLE_RATE < SHORTEST_CLIP * facts.rate:
        raise UnreadableAudio(f"it is shorter than {SHORTEST_CLIP / SAMPLE_RATE} s")
    if peak == 0:
        raise UnreadableAudio("it is all silence")
    if peak > _LOUDEST:
        raise UnreadableAudio(f"its samples reach {peak:.0f}, where full scale is 1")
    return facts
