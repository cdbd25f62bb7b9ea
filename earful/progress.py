"""How far a run has come: the one input of every schedule."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Progress:
    updates: int = 0  # Applied ones; `skipped` counts the others.
    epochs: int = 0  # Completed ones.
    batches: int = 0  # Micro-batches taken from the current epoch's plan, by all ranks together.
    audio_seconds: float = 0.0
    skipped: int = 0

    @property
    def epoch(self) -> int:
        """The epoch, counted from 1, that the latest update belongs to."""
        return self.epochs + 1 if self.batches or not self.epochs else self.epochs

    @property
    def attempts(self) -> int:
        """Orders the checkpoints of a run."""
        return self.updates + self.skipped


@dataclass(frozen=True)
class ForwardContext:
    """What a model may know about a pass besides its input. Every pass is handed its own."""

    progress: Progress
    # What the summed loss is multiplied by before the backward pass. A penalty that is added
    # straight to a gradient must be multiplied by the same.
    loss_weight: float = 1.0
    # None in a real pass. A trial drops no layer, and has all costly regularisers (True) or none (False).
    costliest: bool | None = None


# Whatever is scheduled has its final value.
AFTER_TRAINING = ForwardContext(Progress(audio_seconds=math.inf))
