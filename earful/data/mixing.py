"""Adding other sounds to the rows of a training micro-batch. Their labels stay those of the clean audio."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from earful.config import Settings, setting
from earful.data.cuts import CutTable, read_cuts

_SPEECH_SNR, _NOISE_SNR = (-5, 5), (-5, 20)  # dB, as in WavLM


@dataclass(frozen=True)
class MixingConfig(Settings):
    """Mixing"""

    mix_prob: float = setting(
        0.0,
        "chance that up to half of a row is overlaid with another row, as in WavLM",
        at_least=0,
        at_most=1,
    )
    noise_cuts: tuple[Path, ...] = setting(
        (), "manifests of noises", repeatable=True, needs=("--mix-prob above 0", lambda s: s.mix_prob)
    )
    mix_noise_prob: float = setting(
        0.1,
        "chance that such an overlay is a noise",
        above=0,
        at_most=1,
        needs=("--noise-cuts and --mix-prob above 0", lambda s: s.noise_cuts and s.mix_prob),
    )


def gain_for(snr: float, signal: np.ndarray, other: np.ndarray) -> float:
    """The factor that puts `other` so many dB below `signal`. Silence gets 0."""
    power, disturbance = (np.square(each, dtype=np.float64).mean() for each in (signal, other))
    return float(np.sqrt(power / (disturbance * 10 ** (snr / 10)))) if disturbance else 0.0


@dataclass(frozen=True)
class Mixer:
    config: MixingConfig
    noises: CutTable | None

    def __call__(self, rows: list[np.ndarray], rng: np.random.Generator) -> None:
        """In place."""
        for row in rows:
            if rng.random() >= self.config.mix_prob:
                continue
            if self.noises and rng.random() < self.config.mix_noise_prob:
                other, snr = _excerpt(self.noises, len(row), rng), rng.uniform(*_NOISE_SNR)
            else:
                other, snr = rows[rng.integers(len(rows))], rng.uniform(*_SPEECH_SNR)
            length = min(int(rng.integers(len(row) // 2 + 1)), len(other))
            source, target = (rng.integers(len(each) - length + 1) for each in (other, row))
            row[target : target + length] += gain_for(snr, row, other) * other[source : source + length]


def open_mixer(config: MixingConfig) -> Mixer | None:
    return (
        Mixer(config, read_cuts(config.noise_cuts) if config.noise_cuts else None)
        if config.mix_prob
        else None
    )


def _excerpt(cuts: CutTable, samples: int, rng: np.random.Generator) -> np.ndarray:
    """At most `samples` of any cut: a noise may last for minutes."""
    row = int(rng.integers(len(cuts)))
    samples = min(samples, int(cuts.samples[row]))
    return cuts.audio(row, int(rng.integers(cuts.samples[row] - samples + 1)), samples)
