"""When a run ends."""

import math
from dataclasses import dataclass

from earful.optim.schedule import Schedule
from earful.progress import Progress


@dataclass(frozen=True)
class Length:
    max_updates: int | None
    num_epochs: int | None
    schedule: Schedule

    def reached(self, progress: Progress) -> str | None:
        """The limit that ends the run here, if any."""
        if self.max_updates and progress.updates >= self.max_updates:
            return f"--max-updates {self.max_updates}"
        if self.num_epochs and progress.epochs >= self.num_epochs:
            return f"--num-epochs {self.num_epochs}"
        if (end := self._end_of_schedule()) and progress.updates >= end:
            return f"--total-updates {end}"
        return None

    def last_update(self, progress: Progress, plan_length: int, per_update: int) -> int | None:
        """If none is skipped. An epoch has `plan_length` micro-batches, and an update takes `per_update`."""
        limits = [self.max_updates, self._end_of_schedule()]
        if self.num_epochs:
            this_epoch, each_later = (
                math.ceil(left / per_update) for left in (plan_length - progress.batches, plan_length)
            )
            limits.append(
                progress.updates + this_epoch + (self.num_epochs - progress.epochs - 1) * each_later
            )
        return min(filter(None, limits), default=None)

    def _end_of_schedule(self) -> int | None:
        """Another limit may lead past it, unless the rate is 0 there."""
        end, limited = self.schedule.length, self.max_updates or self.num_epochs
        return end if end and (not limited or self.schedule.factor(Progress(end)) == 0) else None
