"""Learning-rate schedules: a factor on the optimiser's rate, from the run's progress alone."""

from dataclasses import dataclass
from typing import Protocol

from earful.config import Settings, setting
from earful.errors import UserError
from earful.progress import Progress


class Schedule(Protocol):
    @property
    def length(self) -> int | None:
        """The number of updates that the schedule is laid out for, if it has an end."""

    def factor(self, progress: Progress) -> float:
        """The factor for the update that follows `progress`."""


@dataclass(frozen=True)
class LinearSchedule(Settings):
    """Linear warm-up and decay"""

    warmup_updates: int = setting(32_000, "updates over which the rate rises to its peak", at_least=0)
    total_updates: int = setting(400_000, "the update at which the decay ends", at_least=1)
    final_lr_factor: float = setting(
        0.0, "share of the peak rate left after the decay", at_least=0, at_most=1
    )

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
        remaining = max(0, self.total_updates - progress.updates) / (self.total_updates - self.warmup_updates)
        return self.final_lr_factor + (1 - self.final_lr_factor) * remaining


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
        warmth = update / self.warmup_batches if update < self.warmup_batches else 1
        return decay**-0.25 * (self.warmup_start + (1 - self.warmup_start) * warmth)


@dataclass(frozen=True)
class ThreeStageSchedule(Settings):
    """Warm-up for 10% of the updates, hold for 40%, then exponential decay"""

    total_updates: int = setting(80_000, "the update at which the decay ends", at_least=1)

    @property
    def length(self) -> int:
        return self.total_updates

    def factor(self, progress: Progress) -> float:
        done = min(1, progress.updates / self.total_updates)
        return 0.01 + 0.99 * done / 0.1 if done < 0.1 else 0.05 ** max(0, 2 * done - 1)
