"""Values that change as training goes on, and random decisions made on the host."""

from dataclasses import dataclass

import numpy as np
import torch

from earful.config import Settings, setting
from earful.progress import Clock

# A constant, or the corners {time: value} of a piecewise-linear function.
Scheduled = float | dict[float, float]


@dataclass(frozen=True)
class TimetableConfig(Settings):
    ref_duration: float = setting(600.0, "seconds of audio per unit of the regularisers' schedules", above=0)
    regularisers: bool = setting(
        True,
        "skip branches, mask channels and alter gradients as published; 0 leaves only dropout, and starts "
        "from larger weights",
    )


@dataclass(frozen=True)
class Timetable:
    clock: Clock
    ref_duration: float
    regularises: bool = True

    def rate(self, value: Scheduled) -> float:
        """The probability with which a regulariser acts."""
        return self.now(value) if self.regularises else 0

    def now(self, value: Scheduled) -> float:
        if not isinstance(value, dict):
            return value
        time = self.clock.progress.audio_seconds / self.ref_duration
        return float(np.interp(time, list(value), list(value.values())))


def chance(probability: float) -> bool:
    """Drawn on the host, so that a GPU never has to be waited for."""
    return probability > 0 and torch.rand((), device="cpu").item() < probability
