"""All that the trainer knows about a model."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from torch import Tensor, nn

from earful.batch import Batch, Examples, Loss, Needs, TargetDrawer, Targets
from earful.progress import ForwardContext, Progress
from earful.settings import Settings, setting


@dataclass(frozen=True)
class LabelledConfig(Settings):
    """The labels settle this before the model is built."""

    num_classes: int | None = setting(
        None, "rows of the head; none: as many as the labels have clusters", at_least=2, architecture=True
    )


class Objective(nn.Module, ABC):
    """A backbone with a head and a loss."""

    needs: ClassVar[Needs] = Needs()
    tags: ClassVar[Sequence[str]] = ()  # Tables of the presets that apply besides the one of its own name.
    loss_shows_quality: ClassVar[bool] = True  # Whether the lowest validation loss marks the best checkpoint.

    @abstractmethod
    def draw_targets(self, examples: Examples, rng: np.random.Generator) -> Targets:
        """Masks, negatives and the like. Data workers call it ahead of time, so it must read no weight."""

    @abstractmethod
    def forward(self, batch: Batch, context: ForwardContext) -> Loss:
        """Return the loss summed over the batch's targets."""

    def target_drawer(self) -> TargetDrawer:
        return TargetDrawer(self.needs, self.draw_targets)

    def after_update(self, progress: Progress, sums: dict[str, Tensor]) -> None:
        """Called on every rank, once after each applied update, which `progress` counts.

        `sums` holds the totals of `Loss.sums` over all ranks and micro-batches of that update. An EMA
        teacher or a codebook moves here.
        """

    def adopt_backbone(self) -> None:
        """Called when the backbone has been given another model's weights, and the rest has not."""

    def frozen_parameters(self, progress: Progress) -> list[Tensor]:
        """Parameters that have stopped training. Neither momentum nor weight decay moves them."""
        return []

    def take_examples(self) -> list[str]:
        """Lines for the log, gathered in validation."""
        return []

    def metrics(self, means: dict[str, np.ndarray], progress: Progress) -> dict[str, float]:
        """Turn the means of the statistics into what is logged, which must include `accuracy`."""
        return {name: float(mean) for name, mean in means.items() if mean.ndim == 0}

    def collapse(self, metrics: dict[str, float]) -> str | None:
        """If these metrics look like a collapse, say how and give the likely cause."""
        return None
