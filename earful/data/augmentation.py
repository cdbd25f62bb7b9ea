"""Adding rooms, voices and noises to a training micro-batch. No sample moves, so labels still fit."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from earful.audio.reading import ALL_CHANNELS, UnreadableAudio, read_audio
from earful.data.cuts import CutTable, read_cuts
from earful.errors import UserError
from earful.settings import Settings, setting

_SPEECH_SNR, _NOISE_SNR = (-5, 5), (-5, 20)  # dB, of WavLM's overlays
_NOISES = ("--noise-cuts", lambda s: s.noise_cuts)


@dataclass(frozen=True)
class AugmentationConfig(Settings):
    """Augmentation, in training only"""

    noise_cuts: tuple[Path, ...] = setting(
        (),
        "manifests of noises",
        repeatable=True,
        needs=("--noise-prob or --mix-prob above 0", lambda s: s.noise_prob or s.mix_prob),
    )
    noise_prob: float = setting(
        0.5, "chance that a whole row gets a noise", at_least=0, at_most=1, needs=_NOISES
    )
    noise_snr: tuple[float, ...] = setting(
        (10.0, 20.0),
        "the range of its signal-to-noise ratio, in dB",
        at_least=-100,
        at_most=100,
        needs=("noises, and --noise-prob above 0", lambda s: _NOISES[1](s) and s.noise_prob),
    )
    rir_cuts: tuple[Path, ...] = setting((), "manifests of room impulse responses", repeatable=True)
    rir_prob: float = setting(
        0.5,
        "chance that a row is reverberated",
        above=0,
        at_most=1,
        needs=("--rir-cuts", lambda s: s.rir_cuts),
    )
    mix_prob: float = setting(
        0.0,
        "chance that up to half of a row is overlaid with another row, as in WavLM",
        at_least=0,
        at_most=1,
    )
    mix_noise_prob: float = setting(
        0.1,
        "chance that such an overlay is a noise",
        at_least=0,
        at_most=1,
        needs=("noises, and --mix-prob above 0", lambda s: _NOISES[1](s) and s.mix_prob),
    )

    def check(self) -> None:
        if len(self.noise_snr) not in (1, 2) or self.noise_snr[0] > self.noise_snr[-1]:
            raise UserError("--noise-snr takes one number, or the lowest and the highest, as in 10,20.")


class _Unreadable(Exception):
    """Has the cut's id, and what is wrong."""


@dataclass(frozen=True)
class Augmenter:
    config: AugmentationConfig
    noises: CutTable | None = None
    rooms: CutTable | None = None

    @classmethod
    def of(cls, config: AugmentationConfig, trained_on: Iterable[Path]) -> Self | None:
        noises = config.noise_cuts
        if not (noises or config.rir_cuts or config.mix_prob):
            return None
        speech = {path.resolve() for path in trained_on}
        for path in (*noises, *config.rir_cuts):
            if path.resolve() in speech:
                raise UserError(
                    f"{path} would also be trained on as speech. Prepare it into a --manifest-dir of its own."
                )
        tables = [read_cuts(paths) if paths else None for paths in (noises, config.rir_cuts)]
        for table in filter(None, tables):
            gone = table.missing_audio()
            if gone:
                raise UserError(f"Most of the noises or rooms are gone, such as {gone}. Prepare them again.")
        return cls(config, *tables)

    def __call__(self, rows: list[np.ndarray], rng: np.random.Generator) -> dict[str, str]:
        """In place; the rows have no padding. Returns what is wrong with the cuts that could not be added."""
        unreadable = {}
        for row in rows:
            try:
                self._augment(row, rows, rng)
            except _Unreadable as error:
                unreadable[error.args[0]] = error.args[1]
        return unreadable

    def _augment(self, row: np.ndarray, rows: list[np.ndarray], rng: np.random.Generator) -> None:
        config = self.config
        if self.rooms and rng.random() < config.rir_prob:
            # The mean of several microphones is no room's response.
            row[:] = reverberated(row, _excerpt(self.rooms, None, rng, lowest_channel=0))
        if config.mix_prob and rng.random() < config.mix_prob:
            self._overlay(row, rows, rng)
        if self.noises and rng.random() < config.noise_prob:
            noise = np.resize(_excerpt(self.noises, len(row), rng), len(row))  # A short one repeats.
            row += _gain(rng.uniform(config.noise_snr[0], config.noise_snr[-1]), row, noise) * noise

    def _overlay(self, row: np.ndarray, rows: list[np.ndarray], rng: np.random.Generator) -> None:
        if self.noises and rng.random() < self.config.mix_noise_prob:
            other = _excerpt(self.noises, len(row), rng)
            snr = rng.uniform(*_NOISE_SNR)
        else:
            other = rows[rng.integers(len(rows))]
            snr = rng.uniform(*_SPEECH_SNR)
        length = min(int(rng.integers(len(row) // 2 + 1)), len(other))
        source, target = (rng.integers(len(each) - length + 1) for each in (other, row))
        row[target : target + length] += _gain(snr, row, other) * other[source : source + length]


def reverberated(row: np.ndarray, response: np.ndarray) -> np.ndarray:
    """As loud as before, and with the direct sound in its old place."""
    direct = int(np.abs(response).argmax())
    size = 1 << (len(row) + len(response)).bit_length()
    wet = np.fft.irfft(np.fft.rfft(row, size) * np.fft.rfft(response, size))[direct : direct + len(row)]
    return _gain(0, row, wet) * wet if response.any() else row


def _gain(snr: float, signal: np.ndarray, other: np.ndarray) -> float:
    """The factor that puts `other` so many dB below `signal`. Silence gets 0."""
    power, disturbance = (np.square(each, dtype=np.float64).mean() for each in (signal, other))
    return float(np.sqrt(power / (disturbance * 10 ** (snr / 10)))) if disturbance else 0.0


def _excerpt(
    cuts: CutTable, most: int | None, rng: np.random.Generator, lowest_channel: int = ALL_CHANNELS
) -> np.ndarray:
    """At most so many samples of any cut: a noise may last for minutes."""
    row = int(rng.integers(len(cuts)))
    clip = cuts.clip(row)
    samples = min(most or clip.samples, clip.samples)
    start = clip.start + int(rng.integers(clip.samples - samples + 1))
    try:
        return read_audio(clip.path, start, samples, max(lowest_channel, clip.channel))
    except UnreadableAudio as error:
        raise _Unreadable(cuts.ids[row], f"{clip.path} cannot be read: {error}") from error
