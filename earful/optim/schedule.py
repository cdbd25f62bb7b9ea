"""Learning-rate schedules: a factor on the optimiser's rate, from the run's progress alone."""

import math
from dataclasses import dataclass
from itertools import accumulate
from typing import Protocol

from earful.errors import UserError
from earful.progress import Progress
from earful.settings import Settings, setting

_FINAL = "share of the peak rate left after the decay"


class Schedule(Protocol):
    @property
    def length(self) -> int | None:
        """The number of updates that the schedule is laid out for, if it has an end."""

    def factor(self, progress: Progress) -> float:
        """The factor for the update that follows `progress`."""


@dataclass(frozen=True)
class _WarmUp(Settings):
    warmup_updates: int = setting(32_000, "updates over which the rate rises to its peak", at_least=0)
    total_updates: int = setting(400_000, "the update at which the decay ends", at_least=1)

    def check(self) -> None:
        if self.warmup_updates >= self.total_updates:
            raise UserError(
                f"--warmup-updates {self.warmup_updates} must be below --total-updates {self.total_updates}."
            )

    @property
    def length(self) -> int:
        return self.total_updates

    def factor(self, progress: Progress) -> float:
        if progress.updates < self.warmup_updates:
            return (progress.updates + 1) / self.warmup_updates
        return self._decay(progress.updates)

    def _decay(self, updates: int) -> float:
        raise NotImplementedError


@dataclass(frozen=True)
class LinearSchedule(_WarmUp):
    """Linear warm-up and decay"""

    final_lr_factor: float = setting(0.0, _FINAL, at_least=0, at_most=1)

    def _decay(self, updates: int) -> float:
        remaining = max(0, self.total_updates - updates) / (self.total_updates - self.warmup_updates)
        return self.final_lr_factor + (1 - self.final_lr_factor) * self._shape(remaining)

    def _shape(self, remaining: float) -> float:
        return remaining


@dataclass(frozen=True)
class CosineSchedule(LinearSchedule):
    """Linear warm-up and cosine decay"""

    def _shape(self, remaining: float) -> float:
        return (1 - math.cos(math.pi * remaining)) / 2


@dataclass(frozen=True)
class InverseSqrtSchedule(_WarmUp):
    """Linear warm-up, then the inverse root of the updates"""

    def _decay(self, updates: int) -> float:
        return math.sqrt(max(1, self.warmup_updates) / (updates + 1))


@dataclass(frozen=True)
class Eden(Settings):
    """Eden"""

    lr_batches: float = setting(7500.0, "updates after which the rate falls as their inverse root", above=0)
    lr_epochs: float = setting(10.5, "epochs after which it also falls as their inverse root", above=0)
    warmup_batches: float = setting(5000.0, "updates of warm-up", at_least=0)
    warmup_start: float = setting(
        0.0,
        "share of the rate that the warm-up starts from",
        at_least=0,
        at_most=1,
        needs=("--warmup-batches above 0", lambda settings: settings.warmup_batches),
    )

    @property
    def length(self) -> None:
        return None

    def factor(self, progress: Progress) -> float:
        update = progress.updates + 1
        decay = (1 + (update / self.lr_batches) ** 2) * (1 + (progress.epochs / self.lr_epochs) ** 2)
        warm_up = update / self.warmup_batches if update < self.warmup_batches else 1
        return decay**-0.25 * (self.warmup_start + (1 - self.warmup_start) * warm_up)


@dataclass(frozen=True)
class ThreeStageSchedule(Settings):
    """Warm-up from 1%, a hold, then exponential decay"""

    total_updates: int = setting(80_000, "the update at which the decay ends", at_least=1)
    stage_shares: tuple[float, ...] = setting((0.1, 0.4), "shares of the warm-up and of the hold", at_least=0)
    final_lr_factor: float = setting(0.05, _FINAL, at_least=0, at_most=1)

    def check(self) -> None:
        if len(self.stage_shares) != 2 or sum(self.stage_shares) >= 1:
            raise UserError("--stage-shares takes two numbers with a sum below 1, as in 0.1,0.4.")

    @property
    def length(self) -> int:
        return self.total_updates

    def factor(self, progress: Progress) -> float:
        done = min(1, progress.updates / self.total_updates)
        warmed, held = accumulate(self.stage_shares)
        if done < warmed:
            return 0.01 + 0.99 * done / warmed
        return self.final_lr_factor ** max(0, (done - held) / (1 - held))
