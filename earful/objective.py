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
        """Return the loss summed over the batch's targets."""

    @property
    def partly_frozen(self) -> bool:
        """Whether trainable parameters are, for now, meant to get no gradient."""
        return False

    def take_examples(self) -> list[str]:
        """Lines for the log, gathered in validation."""
        return []

    def figures(self, means: dict[str, np.ndarray]) -> dict[str, float]:
        """Turn the means of the statistics into what is logged, which must include `accuracy`."""
        return {name: float(mean) for name, mean in means.items() if mean.ndim == 0}

    def collapse(self, figures: dict[str, float]) -> str | None:
        """If these figures look like a collapse, say how and give the likely cause."""
        return None
