"""The values that pass from the data workers to an objective, and from there to the trainer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from torch import Tensor

SAMPLE_RATE = 16_000
FRAME_HOP = 320  # Samples per frame, at the 50 Hz that every front end gives.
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


@dataclass(frozen=True)
class Needs:
    """What an objective draws its targets from, besides the shape of the micro-batch."""

    labels: bool = False  # Its settings then derive from `LabelledConfig`.
    transcripts: bool = False
    audio: bool = False


@dataclass(frozen=True)
class Examples:
    """A micro-batch in a data worker. What the objective did not ask for is empty."""

    rows: int
    samples: int
    labels: Sequence[np.ndarray] = ()  # Each row's, at 50 Hz.
    transcripts: Sequence[Transcript] = ()
    audio: Sequence[np.ndarray] = ()


@dataclass(frozen=True)
class TargetDrawer:
    """An objective's part in the data workers."""

    needs: Needs
    draw: Callable[[Examples, np.random.Generator], Targets]

    def __call__(self, audio: np.ndarray, annotations: Sequence[Any], rng: np.random.Generator) -> Targets:
        """`audio` is (rows, samples), and `annotations` has each row's labels or transcript."""
        rows, samples = audio.shape
        examples = Examples(
            rows,
            samples,
            labels=annotations if self.needs.labels else (),
            transcripts=annotations if self.needs.transcripts else (),
            audio=list(audio) if self.needs.audio else (),
        )
        return self.draw(examples, rng)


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
    # For `after_update`, which gets their totals. Every pass gives the same names and shapes, in float32.
    sums: dict[str, Tensor] = field(default_factory=dict)
