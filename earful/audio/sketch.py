"""A few numbers that a recording shares with its copies, in any codec, at any rate and at any level.

They are the modulation spectrum of its loudness. Silence that an encoder adds at either end changes none.
"""

import numpy as np

_FREQUENCIES = 0.5 * np.arange(1, 33)  # Hz
_LEVELS = 255
SIZE = len(_FREQUENCIES)


def sketch_of(variance: np.ndarray, window_seconds: float) -> str:
    """From the variance of each window of the signal, as hexadecimal text."""
    amplitude = np.sqrt(variance, dtype=np.float64)
    step = np.exp(-2j * np.pi * _FREQUENCIES[0] * window_seconds * np.arange(len(amplitude)))
    turned = amplitude.astype(complex)
    spectrum = np.zeros(SIZE)
    for index in range(SIZE):  # Each frequency is a multiple of the first.
        turned *= step
        spectrum[index] = abs(turned.sum())
    spectrum *= np.sqrt(_FREQUENCIES)  # The slowest changes would outweigh the rest.
    levels = _LEVELS * spectrum / max(spectrum.max(), 1e-30)
    return levels.round().astype(np.uint8).tobytes().hex()


def direction(sketch: str) -> np.ndarray:
    """A unit vector. The product of two is near 1 for copies."""
    levels = np.frombuffer(bytes.fromhex(sketch), np.uint8).astype(np.float32)
    return levels / max(float(np.linalg.norm(levels)), 1.0)
