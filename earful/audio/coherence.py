"""Whether a recording repeats a clip, judged by the phases of their spectrograms.

The phases of a copy follow the original's through any filter, gain or waveform codec. Those of the same words
spoken again do not. Only sound counts, which is what rises above the clip's steady background.
"""

import numpy as np

from earful.audio.landmarks import HOP, running_maximum, spectrogram
from earful.audio.reading import Clip, read_audio
from earful.batch import SAMPLE_RATE

_COMPARED = 40 * SAMPLE_RATE  # Of a longer clip.
_SLACK = 3 * HOP  # By which the given lag may be off.
_ALIGNED_ON = 2**15  # Samples

_ABOVE_BACKGROUND, _BELOW_LOUDEST = 4.0, 3e-3  # Ratios of power
_SMOOTHING = 9  # Frames
_LEAST_COHERENCE = 0.25  # Of a frame that is repeated. It is 1 in an exact copy, and about 0 by chance.
_LEAST_SHARE = 0.8  # Of the sound of a clip, or of one of these stretches of it, in frames:
_STRETCH = 8 * SAMPLE_RATE // HOP  # anywhere, which is longer than a jingle;
_STRETCH_AT_EDGE = 4 * SAMPLE_RATE // HOP  # up to where the recording begins or ends.

# For a stretch that is to be kept only once. Doubt there must keep both, as it must drop a leak.
_BELOW_LOUDEST_KEPT = 3e-4  # A distant speaker counts too.
_SAME_SOUND = 0.8  # The coherence of a sound with its sum with another, of half its power.
_FAINTEST_COPY = 0.03  # In power. A fainter one may be crosstalk.


def repeated_stretch(clip: Clip, place: int, recording: Clip, lag: int) -> tuple[int, int] | None:
    """The start and the end of what `recording` repeats of `clip`, if that is enough to be a copy.

    Sample `place` of the clip is thought to be about sample `place + lag` of the recording. The result counts
    from the clip's start. Raises `UnreadableAudio`.
    """
    samples = min(clip.samples, _COMPARED)
    first = min(max(0, place - samples // 2), clip.samples - samples)
    sought = _read(clip, first, samples)
    around = _read(recording, first + lag - _SLACK, samples + 2 * _SLACK)
    shift = _best_shift(sought, around, place - first)
    frames, is_repeated = _compare(spectrogram(sought), spectrogram(around[shift : shift + samples]))
    if not is_repeated.any():
        return None
    places = first + frames * HOP
    inside = is_repeated[(places + lag >= 0) & (places + lag < recording.samples)]
    if not (
        (samples == clip.samples and is_repeated.mean() >= _LEAST_SHARE)
        or (len(inside) >= _STRETCH_AT_EDGE and inside.mean() >= _LEAST_SHARE)
        or _moving_sum(is_repeated, _STRETCH).max() >= _LEAST_SHARE * _STRETCH
    ):
        return None
    # A frame here and there agrees by chance.
    neighbours = _moving_sum(is_repeated, 2 * _SMOOTHING + 1) * is_repeated
    start, end = places[neighbours >= _LEAST_SHARE * neighbours.max()][[0, -1]]
    return max(0, int(start) - _SMOOTHING * HOP), min(clip.samples, int(end) + _SMOOTHING * HOP)


def same_sound(
    clip: Clip, recording: Clip, other: Clip, place: int, lag: int
) -> tuple[np.ndarray, np.ndarray]:
    """For each frame of a clip: whether it has sound, and whether `other` has that sound and no more.

    Sample `place` of the clip's `recording` is thought to be about sample `place + lag` of the other one.
    Shared music under different speech is not the same sound. Raises `UnreadableAudio`.
    """
    first = place - _ALIGNED_ON // 2
    around = _read(other, first + lag - _SLACK, _ALIGNED_ON)
    part = _read(recording, first, _ALIGNED_ON - 2 * _SLACK)
    lag += _best_shift(part * np.hanning(len(part)), around, 0) - _SLACK  # Or the two ends would match.
    sought, found = (
        spectrogram(_read(each, clip.start + by, clip.samples)) for each, by in ((recording, 0), (other, lag))
    )
    frames, is_repeated = _compare(sought, found, _BELOW_LOUDEST_KEPT)
    has_sound, is_same = np.zeros((2, len(sought)), bool)
    has_sound[frames] = True
    if is_repeated.any():
        cross = found * sought.conj()
        angles = _phases(_moving_sum(cross[frames[is_repeated]].sum(0), 17))
        shared, own, theirs = (
            _moving_sum(power.sum(1), _SMOOTHING)
            for power in ((cross * angles.conj()).real, np.abs(sought) ** 2, np.abs(found) ** 2)
        )
        agrees = (shared > _SAME_SOUND * np.sqrt(own) * np.sqrt(theirs)) & (theirs > _FAINTEST_COPY * own)
        is_same[frames] = is_repeated & agrees[frames]
    return has_sound, is_same


def _read(clip: Clip, first: int, samples: int) -> np.ndarray:
    """With silence beyond its ends."""
    audio = np.zeros(samples, np.float32)
    start, end = max(0, first), min(clip.samples, first + samples)
    if start < end:
        audio[start - first : end - first] = read_audio(
            clip.path, clip.start + start, end - start, clip.channel
        )
    return audio


def _best_shift(sought: np.ndarray, around: np.ndarray, place: int) -> int:
    """Where `sought` begins in `around`, by their whitened cross-correlation near `place`."""
    samples = _ALIGNED_ON - 2 * _SLACK
    first = max(0, min(place - samples // 2, len(sought) - samples))
    part = sought[first : first + samples]
    cross = np.fft.rfft(around[first:], _ALIGNED_ON) * np.fft.rfft(part, _ALIGNED_ON).conj()
    in_band = cross[: _ALIGNED_ON // 4]  # Up to 4 kHz
    return int(np.abs(np.fft.irfft(_phases(in_band), _ALIGNED_ON)[: 2 * _SLACK + 1]).argmax())


def _compare(
    sought: np.ndarray, found: np.ndarray, below_loudest: float = _BELOW_LOUDEST
) -> tuple[np.ndarray, np.ndarray]:
    """Of two spectrograms: the frames in which the first has sound, and whether the second repeats each."""
    power = np.abs(sought) ** 2
    audible = power[power.any(1)]
    if not len(audible):
        return np.zeros(0, int), np.zeros(0, bool)
    background = running_maximum(np.quantile(audible[:: 1 + len(audible) // 200], 0.2, axis=0), 2)
    excess = np.maximum(0, power - _ABOVE_BACKGROUND * background)
    sound = excess.sum(1)
    frames = np.flatnonzero(sound > below_loudest * max(np.quantile(sound, 0.98), background.sum()))
    if not len(frames):
        return frames, np.zeros(0, bool)
    power = power[frames]
    counted = (excess[frames] > 0) & (power >= np.median(power, 1, keepdims=True))
    turns = _phases(found[frames] * sought[frames].conj()) * counted
    # A filter turns each bin's phase by its own angle. Taken from the bin itself, that would fit any audio.
    by_bin = turns.sum(0)
    angles = _phases(_moving_sum(by_bin, 17) - _moving_sum(by_bin, 5))
    agreement = _moving_sum((turns * angles.conj()).real.sum(1), _SMOOTHING)
    return frames, agreement > _LEAST_COHERENCE * _moving_sum(counted.sum(1), _SMOOTHING)


def _phases(values: np.ndarray) -> np.ndarray:
    return values / np.maximum(np.abs(values), 1e-30)


def _moving_sum(values: np.ndarray, width: int) -> np.ndarray:
    return np.convolve(values, np.ones(width, np.float32))[width // 2 :][: len(values)]
