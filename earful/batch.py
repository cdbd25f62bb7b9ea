"""The values that pass from the data workers to an objective, and from there to the trainer."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from torch import Tensor

SAMPLE_RATE = 16_000
FRAME_HOP = 320  # Samples per frame: all features are at 50 Hz.
FRAME_WINDOW = 400  # Samples that the first frame needs.
FRAME_RATE = SAMPLE_RATE // FRAME_HOP


@dataclass(frozen=True)
class Targets:
    """What an objective drew for one micro-batch: masks, negatives, labels."""

    tensors: dict[str, Tensor]
    count: int  # The number of terms in the summed loss.


# (rows, samples per row, labels of shape (rows, frames) or None, generator) -> targets
TargetDrawer = Callable[[int, int, np.ndarray | None, np.random.Generator], Targets]


@dataclass(frozen=True)
class Batch:
    """One micro-batch. Its rows are cropped to one length, so there is no padding."""

    waveforms: Tensor  # (rows, samples)
    targets: Targets
    seed: int = 0  # For dropout, LayerDrop and any other draw inside the model.
    cut_ids: tuple[str, ...] = ()

    @property
    def seconds(self) -> float:
        return self.waveforms.numel() / SAMPLE_RATE

    def map(self, change: Callable[[Tensor], Tensor]) -> Self:
        tensors = {name: change(tensor) for name, tensor in self.targets.tensors.items()}
        return replace(self, waveforms=change(self.waveforms), targets=Targets(tensors, self.targets.count))


# name -> (sum, count). A sum may be a histogram. It stays on the device until it is logged.
Statistics = dict[str, tuple[Tensor, float]]


@dataclass(frozen=True)
class Loss:
    total: Tensor  # Summed over the targets, in float32.
    statistics: Statistics
