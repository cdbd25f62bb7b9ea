"""Where a long recording has speech, by the Silero voice activity detector."""

from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from earful.audio.reading import Clip
from earful.batch import FRAME_HOP
from earful.errors import UserError

VERSION = 3  # Of the model and the rules below.

_WINDOW, _CONTEXT = 512, 64  # Samples. The model judges 32 ms at a time, and wants a little before them.
_STATE = (1, 1, 128)
_BLOCK = 1920 * _WINDOW  # About a minute, and a whole number of frames.
_LEVEL, _FAINTEST = 0.1, 1e-5  # The RMS of the loudest syllables: after levelling, and at least before it.
_DISTORTION = 0.25
# The lengths below count windows.
_LEVEL_SPAN = 63
_LIKELY, _SURE, _SURE_WINDOWS = 0.5, 0.8, 3  # Speech is a run of likely windows, of which a few are sure.
_PADDING = 8
_LONGEST_PAUSE = 63


class Activity(NamedTuple):
    """For each whole frame of a clip."""

    is_speech: np.ndarray  # With a quarter second on each side, and with pauses of up to 2 s.
    variance: np.ndarray


def detect(clip: Clip) -> Activity:
    """Memory holds a minute of audio at a time."""
    hidden = cell = np.zeros(_STATE, np.float32)
    probabilities = []
    variances = []
    for start in range(0, clip.samples, _BLOCK):
        samples = min(_BLOCK, clip.samples - start)
        before = min(start, _LEVEL_SPAN * _WINDOW)
        after = min(clip.samples - start - samples, _LEVEL_SPAN * _WINDOW)
        audio = clip.read(start - before, before + samples + after)
        windows = _distorted(_levelled_windows(audio)[before // _WINDOW :][: -(-samples // _WINDOW)])
        inputs = {"input": windows, "h": hidden, "c": cell}
        probability, hidden, cell = _model().run(["speech_probs", "hn", "cn"], inputs)
        probabilities.append(probability.ravel())
        variances.append(audio[before:][: samples // FRAME_HOP * FRAME_HOP].reshape(-1, FRAME_HOP).var(1))
    variance = np.concatenate(variances)
    centres = np.arange(len(variance)) * FRAME_HOP + FRAME_HOP // 2
    return Activity(_decide(np.concatenate(probabilities))[centres // _WINDOW], variance)


def runs_of(mask: np.ndarray) -> list[list[int]]:
    """The start and the end of each run of true values."""
    return np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2).tolist()


def _levelled_windows(audio: np.ndarray) -> np.ndarray:
    """(windows, _CONTEXT + _WINDOW). The model misses quiet speech, so all sounds get the same level."""
    padded = np.pad(audio, (_CONTEXT, _WINDOW - 1), "edge")
    windows = sliding_window_view(padded, _CONTEXT + _WINDOW)[::_WINDOW]
    windows = windows - windows.mean(1, keepdims=True)
    rms = np.sqrt(np.square(windows).mean(1))
    # A running maximum bridges the pauses. A running minimum of that puts each step in level back in place.
    peaks = sliding_window_view(np.pad(rms, _LEVEL_SPAN - 1, "reflect"), _LEVEL_SPAN).max(1)
    level = sliding_window_view(peaks, _LEVEL_SPAN).min(1)
    return windows * (_LEVEL / level.clip(_FAINTEST))[:, None]


def _distorted(windows: np.ndarray) -> np.ndarray:
    """Rectifying spreads harmonics over all bands. The model then misses far less telephone speech."""
    rectified = np.abs(windows)
    return windows + _DISTORTION * (rectified - rectified.mean(1, keepdims=True))


def _decide(probabilities: np.ndarray) -> np.ndarray:
    is_speech = np.zeros(len(probabilities), bool)
    last_end = None
    for start, end in runs_of(probabilities > _LIKELY):
        if np.count_nonzero(probabilities[start:end] > _SURE) >= _SURE_WINDOWS:
            joins = last_end is not None and start - last_end < _LONGEST_PAUSE
            is_speech[last_end if joins else max(0, start - _PADDING) : end + _PADDING] = True
            last_end = end
    return is_speech


@cache
def _model() -> Any:
    """Threads share it. Importing silero_vad would set torch to one thread, so only its file is used."""
    import onnxruntime

    package = find_spec("silero_vad")
    if not package or not package.origin:
        raise UserError("Finding speech needs the package silero-vad. Run `pip install -r requirements.txt`.")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    path = Path(package.origin).with_name("data") / "silero_vad_16k_sequence.onnx"
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
