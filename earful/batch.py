"""The values that pass from the data workers to an objective, and from there to the trainer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from torch import Tensor

SAMPLE_RATE = 16_000
FRAME_HOP = 320  # Samples per frame: all features are at 50 Hz.
FRAME_WINDOW = 400  # Samples that the first frame needs.
FRAME_RATE = SAMPLE_RATE // FRAME_HOP


@dataclass(frozen=True)
class Transcript:
    samples: int  # The length of its audio, without padding.
    tokens: Sequence[int]
    text: str


@dataclass(frozen=True)
class Targets:
    """What an objective drew for one micro-batch: masks, negatives, labels."""

    tensors: dict[str, Tensor]
    count: int  # The number of terms in the summed loss.
    transcripts: tuple[Transcript, ...] = ()


# (rows, samples per row, each row's frame labels or transcript, generator) -> targets
TargetDrawer = Callable[[int, int, Sequence[Any], np.random.Generator], Targets]


@dataclass(frozen=True)
class Batch:
    """One micro-batch. Only rows with transcripts are padded."""

    waveforms: Tensor  # (rows, samples)
    targets: Targets
    seed: int = 0  # For dropout, LayerDrop and any other draw inside the model.
    cut_ids: tuple[str, ...] = ()

    @property
    def seconds(self) -> float:
        return (sum(row.samples for row in self.targets.transcripts) or self.waveforms.numel()) / SAMPLE_RATE

    def map(self, change: Callable[[Tensor], Tensor]) -> Self:
        tensors = {name: change(tensor) for name, tensor in self.targets.tensors.items()}
        return replace(self, waveforms=change(self.waveforms), targets=replace(self.targets, tensors=tensors))


# name -> (sum, count). A sum may be a histogram. It stays on the device until it is logged.
Statistics = dict[str, tuple[Tensor, float]]


@dataclass(frozen=True)
class Loss:
    total: Tensor  # Summed over the targets, in float32.
    statistics: Statistics
