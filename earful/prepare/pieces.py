"""Cutting a long recording at its pauses. Positions count windows of about 20 ms."""

import numpy as np

LONGEST_UNCUT = 40.0  # Seconds. LibriSpeech's utterances reach 35.
SILENCE = 1e-8  # The variance of a few steps of 16-bit audio.
_SHORTEST, _USUAL, _LONGEST = 110, 250, 750  # Training keeps cuts of 2 s, and crops beyond 15.6 s.
_PAUSE = 11
_FAR_BELOW_SPEECH = 1e-5  # 50 dB, so that a distant speaker is kept.


def cut_at_pauses(variance: np.ndarray) -> list[tuple[int, int]]:
    """The pieces cover everything but the middle of long silences."""
    audible = variance[variance > SILENCE]
    loud = variance > max(SILENCE, _FAR_BELOW_SPEECH * np.quantile(audible, 0.9))
    # Silence around a short sound makes its piece long enough to be trained on.
    kept = np.convolve(loud, np.ones(_SHORTEST + 1), "same") > 0
    kept[:_SHORTEST] |= kept[0]
    kept[-_SHORTEST:] |= kept[-1]
    smoothed = np.convolve(variance, np.hanning(_PAUSE + 2), "same")
    pieces = []
    for start, end in np.flatnonzero(np.diff(kept, prepend=False, append=False)).reshape(-1, 2).tolist():
        while end - start > _LONGEST:
            latest = min(start + _LONGEST, end - _SHORTEST)
            cut = latest - int(smoothed[latest : start + _USUAL : -1].argmin())
            pieces.append((start, cut))
            start = cut
        pieces.append((start, end))
    return pieces
