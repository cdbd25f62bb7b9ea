"""All that the trainer knows about a model."""

from abc import ABC, abstractmethod

import numpy as np
from torch import nn

from earful.batch import Batch, Loss, TargetDrawer
from earful.progress import Clock


class Objective(nn.Module, ABC):
    """A backbone with a head and a loss."""

    clock: Clock

    @abstractmethod
    def target_drawer(self) -> TargetDrawer:
        """Return the function that data workers call for each micro-batch. It holds no weights."""

    @abstractmethod
    def forward(self, batch: Batch) -> Loss:
        """Return the loss summed over the batch's targets. The statistics include `accuracy`."""

    def figures(self, means: dict[str, np.ndarray]) -> dict[str, float]:
        """Turn the means of the statistics into what is logged. Override it to reduce histograms."""
        return {name: float(mean) for name, mean in means.items() if mean.ndim == 0}

    def collapse(self, figures: dict[str, float]) -> str | None:
        """If these figures look like a collapse, say how and give the likely cause."""
        return None
