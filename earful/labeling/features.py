"""The features that are clustered."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torchaudio.compliance import kaldi
from torchaudio.functional import compute_deltas

from earful.batch import FRAME_WINDOW, SAMPLE_RATE


@dataclass(frozen=True)
class Features:
    extract: Callable[[np.ndarray], np.ndarray]  # (samples,) -> (frames, width)
    rate: int
    source: dict[str, Any]  # What info.json says about them.


def mfcc_features() -> Features:
    """13 Kaldi MFCC with deltas and double deltas, as in HuBERT's first iteration."""
    return Features(_mfcc, 100, {"features": "mfcc"})


def _mfcc(audio: np.ndarray) -> np.ndarray:
    audio = np.pad(audio, (0, max(0, FRAME_WINDOW - len(audio))))
    cepstra = kaldi.mfcc(torch.from_numpy(audio)[None], sample_frequency=SAMPLE_RATE, use_energy=False).T
    deltas = compute_deltas(cepstra)
    return torch.cat([cepstra, deltas, compute_deltas(deltas)]).T.contiguous().numpy()
