"""Long recordings in which speech takes turns with synthetic music, noise and silence."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from earful.batch import FRAME_HOP, SAMPLE_RATE

_LEVEL = 0.05  # The RMS of speech: -26 dBFS.
_TABLE = 2048  # Samples in one period of a wavetable.
_SCALE = np.array([0, 2, 4, 5, 7, 9, 11])
Rng = np.random.Generator


class Part(NamedTuple):
    kind: str  # speech, or a key of OTHER_SOUNDS
    audio: np.ndarray


def _note(
    rng: Rng, table: np.ndarray, pitch: float, samples: int, decay: float, vibrato: float
) -> np.ndarray:
    """`pitch` is a MIDI number, `decay` is per second, and `vibrato` a share of the frequency."""
    time = np.arange(samples, dtype=np.float32) / SAMPLE_RATE
    rate = 2 * np.pi * rng.uniform(5, 7)
    periods = 440 * 2 ** ((pitch - 69) / 12) * (time + vibrato / rate * np.sin(rate * time))
    envelope = np.exp(-decay * time) * np.minimum(1, np.minimum(time, time[::-1]) / 0.02)
    return table[(periods * _TABLE).astype(int) % _TABLE] * envelope


def _timbre(rng: Rng, harmonics: int) -> np.ndarray:
    numbers = np.arange(1, harmonics + 1)
    weights = rng.uniform(0.2, 1, harmonics) / numbers ** rng.uniform(0.5, 1.5)
    return weights @ np.sin(2 * np.pi * np.outer(numbers, np.arange(_TABLE)) / _TABLE)


def _drums(rng: Rng, beat: int) -> np.ndarray:
    """One bar of kick, snare and hi-hat."""
    time = np.arange(beat) / SAMPLE_RATE
    kick = 2 * np.sin(2 * np.pi * (50 * time - 3 * np.exp(-30 * time))) * np.exp(-12 * time)
    snare = (rng.standard_normal(beat) + np.sin(2 * np.pi * 190 * time)) * np.exp(-20 * time)
    hat = 0.2 * np.diff(rng.standard_normal(beat + 1)) * np.exp(-60 * (time % (time[-1] / 2)))
    return np.concatenate([kick + hat, snare + hat] * 2)


def music(rng: Rng, samples: int) -> np.ndarray:
    """A melody with vibrato, in the range of a voice. Chords, a bass and drums each join in most pieces."""
    beat = 2 * round(30 * SAMPLE_RATE / rng.uniform(70, 150))
    key = int(rng.integers(48, 60))
    lead, keys, bass = _timbre(rng, 10), _timbre(rng, 8), _timbre(rng, 5)
    has_chords, has_bass, has_drums = rng.random(3) < 0.75
    decay, vibrato = rng.choice([0.3, 4.0]), rng.uniform(0.005, 0.03)
    drums = has_drums * _drums(rng, beat)

    def pitch(degree: int) -> float:
        return key + 12 * (degree // 7) + _SCALE[degree % 7]

    bars: list[np.ndarray] = []
    while len(bars) * 4 * beat < samples:
        root = int(rng.choice([0, 3, 4, 5]))
        edges = np.flatnonzero([True, *(rng.random(7) < 0.6), True]) * beat // 2
        melody = [
            _note(rng, lead, pitch(root + int(rng.integers(6))), n, decay, vibrato) for n in np.diff(edges)
        ]
        bar = np.concatenate(melody) + 0.6 * drums
        if has_chords:
            bar += 0.4 * sum(_note(rng, keys, pitch(root + step), 4 * beat, 0.7, 0) for step in (0, 2, 4))
        if has_bass:
            bar += 0.7 * np.tile(_note(rng, bass, pitch(root - 14), beat, 3, 0), 4)
        bars.append(bar)
    return np.concatenate(bars)[:samples]


def noise(rng: Rng, samples: int) -> np.ndarray:
    """White to brown. It may swell like traffic or wind, and have mains hum."""
    size = 1 << samples.bit_length()
    hertz = np.fft.rfftfreq(size, 1 / SAMPLE_RATE).clip(50)
    spectrum = np.fft.rfft(rng.standard_normal(size, np.float32)) / hertz ** rng.uniform(0, 1)
    audio = np.fft.irfft(spectrum)[:samples]
    time = np.arange(samples, dtype=np.float32) / SAMPLE_RATE
    audio *= (1 + rng.choice([0, 0.6]) * np.sin(2 * np.pi * rng.uniform(0.1, 3) * time)) / audio.std()
    return audio + rng.choice([0, 0.5]) * np.sin(2 * np.pi * 50 * time) ** 9


def at_level(audio: np.ndarray, decibels: float) -> np.ndarray:
    """Relative to speech."""
    return (audio * (_LEVEL * 10 ** (decibels / 20) / audio.std())).astype(np.float32)


OTHER_SOUNDS: dict[str, Callable[[Rng, int], np.ndarray]] = {
    "music": lambda rng, samples: at_level(music(rng, samples), rng.uniform(-6, 6)),
    "noise": lambda rng, samples: at_level(noise(rng, samples), rng.uniform(-20, 3)),
    "silence": lambda rng, samples: at_level(noise(rng, samples), rng.uniform(-60, -35)),
}


def trimmed(utterance: np.ndarray) -> np.ndarray:
    """From the first to the last frame within 25 dB of the mean power. The pauses between them stay."""
    power = utterance[: len(utterance) // FRAME_HOP * FRAME_HOP].reshape(-1, FRAME_HOP).var(1)
    loud = np.flatnonzero(power > power.mean() * 10**-2.5)
    return utterance[loud[0] * FRAME_HOP : (loud[-1] + 1) * FRAME_HOP]


def programme(rng: Rng, utterances: Iterable[np.ndarray]) -> Iterator[Part]:
    """Each utterance is followed at once by another sound, so that half of the whole is not speech."""
    for utterance in utterances:
        speech = at_level(trimmed(utterance), 0)
        kind = str(rng.choice(list(OTHER_SOUNDS), p=[0.5, 0.3, 0.2]))
        yield Part("speech", speech)
        yield Part(kind, OTHER_SOUNDS[kind](rng, round(len(speech) * rng.uniform(0.2, 1.8))))
