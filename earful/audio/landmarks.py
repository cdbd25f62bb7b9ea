"""Fingerprints that a stretch of audio shares with its copies, and an index that finds them.

A fingerprint lists the peaks of a spectrogram in the telephone band. A landmark is a pair of nearby peaks
(Wang, 2003). A copy has many landmarks of its original, all at the same lag.
"""

import base64
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from earful.audio.reading import Clip, read_audio

VERSION = 1  # Raising it has all fingerprints taken again.
WINDOW, HOP = 1024, 256
_BAND = slice(20, 218)  # 310 to 3,400 Hz
_BINS = _BAND.stop - _BAND.start
_TAPER = np.hanning(WINDOW).astype(np.float32)
_TILT = np.arange(_BAND.start, _BAND.stop, dtype=np.float32)  # Or the lowest harmonics take all the peaks.
_AT_ONCE, _BLOCK, _LOOKED_UP = 32, 1024, 2048  # Frames that are transformed, read, and looked up together.

_PEAK_FRAMES, _PEAK_BINS = 4, 6  # A peak is the highest point so far to either side,
_STEADY = 16  # is twice as high as its bin so many frames before or after it, which a hum is not,
_RIVAL_FRAMES, _MOST_RIVALS = 16, 12  # and has fewer than so many higher peaks within so many frames.
_PAIRS, _LONGEST_PAIR = 6, 63  # Each is paired with the next ones, within so many frames.
_NO_PEAK = 2**16 - 1  # Continues a gap that 16 bits cannot hold.

_HITS_PER_LANDMARK = 50  # On average. Commoner landmarks are passed over, which keeps the time linear.
_LEAST_VOTES, _LEAST_SHARE, _ENOUGH_LANDMARKS = 6, 0.02, 500
# One vowel can match by chance. So votes must come from a moment of so many frames for so many landmarks.
_MOMENT, _LANDMARKS_PER_MOMENT = 16, 130


def spectrogram(audio: np.ndarray) -> np.ndarray:
    """(samples,) -> (frames, bins), complex. Frame n is centred on sample n × HOP."""
    frames = sliding_window_view(np.pad(audio, WINDOW // 2), WINDOW)[::HOP]
    spectra = np.empty((len(frames), _BINS), np.complex64)
    for first in range(0, len(frames), _AT_ONCE):
        tapered = frames[first : first + _AT_ONCE] * _TAPER
        # Without a norm, numpy computes in double precision.
        spectra[first : first + _AT_ONCE] = np.fft.rfft(tapered, norm="ortho")[:, _BAND]
    return spectra


def running_maximum(values: np.ndarray, reach: int) -> np.ndarray:
    """Along the first axis, over `reach` places to either side."""
    highest = values.copy()
    for step in range(1, reach + 1):
        np.maximum(highest[step:], values[:-step], out=highest[step:])
        np.maximum(highest[:-step], values[step:], out=highest[:-step])
    return highest


def fingerprint_of(clip: Clip) -> str:
    """The gaps between its peaks, as text of about 60 bytes a second. Raises `UnreadableAudio`."""
    peaks = []
    for first in range(0, clip.samples, _BLOCK * HOP):
        samples = min(_BLOCK * HOP - 1, clip.samples - first)
        audio = read_audio(clip.path, clip.start + first, samples, clip.channel)
        peaks.append(first // HOP * _BINS + _peaks(audio))
    whole, rest = np.divmod(np.diff(np.concatenate([[0], *peaks])), _NO_PEAK)
    gaps = np.full(len(rest) + whole.sum(), _NO_PEAK, "<u2")
    gaps[np.cumsum(whole + 1) - 1] = rest
    return base64.b64encode(gaps.tobytes()).decode()


def _peaks(audio: np.ndarray) -> np.ndarray:
    """Their places in the flattened spectrogram, in order."""
    heights = np.abs(spectrogram(audio)) * _TILT
    around = running_maximum(heights, _PEAK_FRAMES).T.copy()
    places = np.flatnonzero(heights == running_maximum(around, _PEAK_BINS).T)
    flat = np.append(heights, np.float32(0))  # Places beyond either end name that zero.
    earlier, later = (flat[(places + step * _BINS).clip(-1, heights.size)] for step in (-_STEADY, _STEADY))
    places = places[flat[places] > 2 * np.minimum(earlier, later)]
    frames, own = places // _BINS, flat[places]
    rivals = np.zeros(len(places), int)
    for step in range(1, 3 * _MOST_RIVALS):
        is_near = frames[step:] - frames[:-step] <= _RIVAL_FRAMES
        rivals[step:] += is_near & (own[:-step] > own[step:])
        rivals[:-step] += is_near & (own[step:] > own[:-step])
    return places[rivals < _MOST_RIVALS]


def _landmarks(fingerprint: str) -> tuple[np.ndarray, np.ndarray]:
    """Each one's key, and the frame of its first peak. They are in the order of those frames."""
    gaps = np.frombuffer(base64.b64decode(fingerprint), "<u2")
    frames, bins = np.divmod(gaps.cumsum(dtype=np.int64)[gaps != _NO_PEAK], _BINS)
    first = np.arange(len(frames)).repeat(_PAIRS)
    second = first + np.tile(np.arange(1, _PAIRS + 1), len(frames))
    first, second = first[second < len(frames)], second[second < len(frames)]
    apart = frames[second] - frames[first]
    keys = (apart * _BINS + bins[first]) * _BINS + bins[second]
    kept = apart <= _LONGEST_PAIR
    return keys[kept].astype(np.int32), frames[first[kept]].astype(np.int32)


class Candidate(NamedTuple):
    """A clip of the index that may have the audio of the clip that was looked up."""

    number: int
    place: int  # In samples from its start: the middle of the landmarks that they share.
    own_place: int  # The same moment in the clip that was looked up, to within a frame or two.


class LandmarkIndex:
    """Of some clips, which it numbers in order. It takes 12 bytes a landmark, or 6 MB an hour."""

    def __init__(self, fingerprints: Iterable[str]) -> None:
        landmarks = list(map(_landmarks, fingerprints))
        self._sizes = np.array([len(keys) for keys, _ in landmarks], np.int64)
        keys, frames = (np.concatenate(parts) for parts in zip(_landmarks(""), *landmarks, strict=True))
        order = keys.argsort()
        self._keys, self._frames = keys[order], frames[order]
        self._numbers = np.arange(len(landmarks), dtype=np.int32).repeat(self._sizes)[order]

    def candidates(self, fingerprint: str) -> Iterator[Candidate]:
        """Half a minute of a clip at a time, with the likeliest first. Only the audio can confirm them."""
        keys, frames = _landmarks(fingerprint)
        starts = np.flatnonzero(np.diff(frames // _LOOKED_UP)) + 1
        for own_keys, own_frames in zip(np.split(keys, starts), np.split(frames, starts), strict=True):
            yield from self._vote(own_keys, own_frames, len(keys))

    def _vote(self, keys: np.ndarray, frames: np.ndarray, size: int) -> Iterator[Candidate]:
        firsts = self._keys.searchsorted(keys)
        counts = self._keys.searchsorted(keys, "right") - firsts
        rarest = counts.argsort(kind="stable")
        counts[rarest[counts[rarest].cumsum() > _HITS_PER_LANDMARK * len(keys)]] = 0
        hits = np.arange(counts.sum()) + (firsts - counts.cumsum() + counts).repeat(counts)
        frames = frames.repeat(counts)
        # A ballot names a clip and a lag. Frames fall differently in a copy, so the next lag counts too.
        ballots = (self._numbers[hits].astype(np.int64) << 32) + (self._frames[hits] - frames) + 2**31
        order = ballots.argsort()
        ballots, frames = ballots[order], frames[order]
        needed = _LEAST_VOTES - 1
        choices = np.unique(ballots[:-needed][ballots[needed:] - ballots[:-needed] <= 1])
        starts, ends = ballots.searchsorted(choices), ballots.searchsorted(choices + 1, "right")
        sizes = np.minimum(self._sizes[choices >> 32], min(size, _ENOUGH_LANDMARKS))
        shares = (ends - starts) / sizes
        tried: set[int] = set()
        for best in np.argsort(-shares, kind="stable")[: (shares >= _LEAST_SHARE).sum()]:
            choice, voters = int(choices[best]), frames[starts[best] : ends[best]]
            moments = len(set((voters // _MOMENT).tolist()))
            if choice not in tried and moments >= sizes[best] // _LANDMARKS_PER_MOMENT:
                tried.update(range(choice - 2, choice + 3))
                frame = int(np.median(voters))
                yield Candidate(choice >> 32, (frame + choice % 2**32 - 2**31) * HOP, frame * HOP)
