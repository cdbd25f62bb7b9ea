"""The highest frequency that a recording really has, whatever its sample rate."""

import numpy as np

from earful.batch import SAMPLE_RATE

NYQUIST = SAMPLE_RATE // 2
_WINDOW = 512
_BAND = 250  # Hz
_LOWEST = 3000  # Hz. Below this, speech itself can fall as steeply as a filter.
_CLIFF = 22.0  # dB


def bandwidth(audio: np.ndarray) -> int | None:
    """In Hz, in steps of 250. `None` for silence, and for under a tenth of a second.

    A spectrum of speech falls gradually. A filter or a lower sample rate ends it in a cliff, above which
    there is only the noise of coding. No level is assumed for that, so quiet recordings are judged alike.
    """
    if len(audio) < SAMPLE_RATE // 10 or not np.ptp(audio):
        return None
    frames = np.lib.stride_tricks.sliding_window_view(audio, _WINDOW)[:: _WINDOW // 2]
    power = np.square(np.abs(np.fft.rfft(frames * np.blackman(_WINDOW)))).mean(0)[:-1]
    # The median passes over a whistle.
    levels = 10 * np.log10(np.median(power.reshape(NYQUIST // _BAND, -1), axis=1) + 1e-30)
    for band in range(_LOWEST // _BAND, len(levels) - 1):
        if levels[band - 4 : band].max() - levels[band:].max() >= _CLIFF:
            return band * _BAND
    return NYQUIST
