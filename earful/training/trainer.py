"""The training loop."""

import logging
import math
import time
from collections.abc import Iterator
from contextlib import closing, nullcontext
from dataclasses import dataclass, replace
from itertools import count as count_from
from pathlib import Path

from earful.data.loader import Loader, RankBatches
from earful.data.plan import Plan
from earful.errors import UserError
from earful.experiment.folder import BEST
from earful.optim.schedule import Schedule
from earful.progress import Progress
from earful.runtime.signals import StopRequest
from earful.settings import AUTO, Settings, setting
from earful.training.checkpointing import RunState, Saver
from earful.training.metrics import MetricAccumulator, MetricsLogger, validate
from earful.training.monitor import HealthMonitor
from earful.training.probing import Probing
from earful.training.step import BatchTooLarge

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunLength:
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


@dataclass(frozen=True)
class LoopConfig(Settings):
    """The run"""

    exp_dir: Path = setting(Path("exp/hubert"), "folder for checkpoints, logs and metrics")
    world_size: int = setting(
        1, "processes to start, one per GPU; torchrun and srun set it", at_least=1, at_most=4096
    )
    master_port: int | None = setting(
        None,
        "port on which the processes meet; none: no fixed port",
        at_least=1,
        at_most=65_535,
        needs=("--world-size above 1", lambda settings: settings.world_size > 1),
    )
    accum_grad: int = setting(
        1,
        "micro-batches per process and update; auto: as many as fill --update-duration, or else 1",
        at_least=1,
        at_most=10**7,
        automatic=True,
    )
    update_duration: float | None = setting(
        None,
        "seconds of audio per update",
        above=0,
        at_most=10**6,
        needs=(
            "--accum-grad auto",
            lambda settings: settings.accum_grad == AUTO or not settings.update_duration,
        ),
    )
    num_epochs: int | None = setting(None, "stop after this epoch", at_least=1)
    max_updates: int | None = setting(
        None, "stop after this update; the schedule stays, so the run can be extended", at_least=1
    )
    seed: int = setting(42, "for the weights, the order, crops, masks and dropout", at_least=0, below=2**63)
    num_workers: int | None = setting(
        None,
        "threads per process that read audio; none: its cores less one, from 2 to 8",
        at_least=0,
        at_most=1024,
    )
    log_interval: int = setting(50, "updates between log lines", at_least=1)
    valid_interval: int = setting(
        0, "also validate every so many updates; 0: after each epoch only", at_least=0
    )
    epoch_interval: int = setting(1, "validate and write epoch-N.pt after every so many epochs", at_least=1)
    tensorboard: bool = setting(True, "write TensorBoard events")
    dry_run: bool = setting(False, "check flags and data, describe the run, and stop")


@dataclass
class Trainer:
    config: LoopConfig
    state: RunState
    schedule: Schedule
    train: Loader
    valid: Loader
    saver: Saver
    health: HealthMonitor
    stop_request: StopRequest
    probing: Probing | None = None

    def __post_init__(self) -> None:
        self.stepper, self.world = self.state.stepper, self.state.stepper.world
        self.experiment = self.saver.experiment
        config, start = self.config, self.state.progress
        self._length = RunLength(config.max_updates, config.num_epochs, self.schedule)
        self._per_update = self.world.size * config.accum_grad
        self._last_update = self._length.last_update(start, self.state.plan_length, self._per_update)
        self._reporter = MetricsLogger(start, self._last_update)
        self._while_saving = self.world.with_long_timeout()
        self._accumulator = MetricAccumulator()
        self._latest_update: dict[str, float] = {}  # Figures that wait for the next log line.
        self._saved_at = time.monotonic()

    def run(self) -> bool:
        """Return whether the run reached its end, as opposed to being asked to stop."""
        writing = self._reporter.writing_to(self.experiment.metrics, self.config.tensorboard)
        with writing if self.world.is_main else nullcontext(), self.saver.finishing():
            self._catch_up()
            finished = bool(self.ending()) or self._train()
        self._while_saving.sum(0)
        return finished and not self._asked_to_stop()

    def ending(self) -> str | None:
        """The limit that the run has reached, if any."""
        return self._length.reached(self.state.progress)

    def last_epoch(self) -> int | None:
        per_epoch = math.ceil(self.state.plan_length / self._per_update)
        return self._last_update and math.ceil(self._last_update / per_epoch)

    def _catch_up(self) -> None:
        """On what a stop or a failure has interrupted."""
        names = self._probe()
        if self.state.awaiting_validation is not None:
            self.state.awaiting_validation += names
            self._validate_if_due()
        elif names:
            self._save(names)

    def _train(self) -> bool:
        world = self.world
        shares = self.train.updates_of_epochs(self._plans(), world.rank, world.size, self.config.accum_grad)
        with closing(shares):
            for share in self._reporter.waiting_for(shares):
                self.saver.check()
                # Whatever one rank alone knows is settled here, so all take the same branches below.
                count, seconds, unreadable, stop, timer = world.sum(
                    sum(batch.targets.count for batch in share.batches),
                    sum(batch.seconds for batch in share.batches if batch.targets.count),
                    len(share.unreadable),
                    bool(self.stop_request),
                    world.is_main and self._timer_is_due(),
                )
                if stop or timer:
                    self._save([f"checkpoint-{self.state.progress.updates}.pt"])
                if stop:
                    return False
                if unreadable:
                    self.health.check_unreadable(share.unreadable)
                applied = self._update(share, count, seconds)
                self._keep_records(applied)
                if self.ending():
                    break
        return True

    def _plans(self) -> Iterator[Plan]:
        """What is left of this epoch, and every later one."""
        start = self.state.progress
        yield self.train.plan(self.config.seed, start.epochs + 1)[start.batches :]
        for epoch in count_from(start.epochs + 2):
            yield self.train.plan(self.config.seed, epoch)

    def _update(self, share: RankBatches, count: float, seconds: float) -> bool:
        before = self.state.progress
        rate_factor = self.schedule.factor(before)
        try:
            with self.health.watching() as probe:
                outcome = self.stepper.update(share.batches, count, before, rate_factor) if count else None
        except BatchTooLarge as error:
            if before.updates:
                self.saver.rescue([f"checkpoint-{before.updates}.pt"])
            raise UserError(
                f"Out of memory after update {before.updates}, and nothing is lost. Lower --max-duration "
                f"from {self.train.config.max_duration:g} (--update-duration keeps the audio per update), or "
                "set --checkpoint-activations 1."
            ) from error
        if outcome:
            self.health.check_update(outcome, probe, share.batches, count)
        after = replace(before, batches=before.batches + share.taken)
        if after.batches == self.state.plan_length:
            after = replace(after, epochs=after.epochs + 1, batches=0)
        if outcome is None or not outcome.applied:
            self.state.progress = replace(after, skipped=after.skipped + 1)
            return False
        self.state.progress = replace(
            after, updates=after.updates + 1, audio_seconds=after.audio_seconds + seconds
        )
        self.stepper.after_update(self.state.progress)
        self._accumulator.add(outcome.statistics)
        self._latest_update = {"lr": self.stepper.base_rate * rate_factor, "grad_norm": outcome.gradient_norm}
        self.state.average.sample(self.stepper.objective, self.state.progress.updates)
        self._reporter.advance(self.state.progress)
        return True

    def _keep_records(self, applied: bool) -> None:
        progress = self.state.progress

        def every(interval: int) -> bool:
            return applied and interval > 0 and progress.updates % interval == 0

        run_ended = self.ending() is not None
        epoch_ended = progress.batches == 0 and (
            run_ended or progress.epochs % self.config.epoch_interval == 0
        )
        names = [f"checkpoint-{progress.updates}.pt"] if every(self.experiment.config.save_every_n) else []
        if epoch_ended:
            names.append(f"epoch-{progress.epochs}.pt")
        if every(self.config.log_interval):
            self._log()
        names += self._probe()
        if epoch_ended or run_ended or every(self.config.valid_interval):
            self.state.awaiting_validation = names
            self._validate_if_due()
        elif names:
            self._save(names)

    def _validate_if_due(self) -> None:
        """The state is written afterwards, once, with the result. A failure or a stop writes it without."""
        if (names := self.state.awaiting_validation) is None:
            return
        self._log()
        try:
            loss = self._validate()
        except Exception:
            try:
                self.saver.rescue(names)
            except Exception as error:  # It must not hide the cause.
                logger.warning("The run could not be saved: %s", error)
            raise
        if loss is not None:
            self.state.awaiting_validation, best = None, self.state.best_valid_loss
            is_lowest = math.isfinite(loss) and (best is None or loss < best)
            if is_lowest and self.stepper.objective.loss_shows_quality:
                self.state.best_valid_loss, names = loss, [*names, BEST]
        if names or self.ending():
            self._save(names)

    def _probe(self) -> list[str]:
        return self.probing.run_if_due(bool(self.ending()), self._reporter) if self.probing else []

    def _log(self) -> None:
        if not self._latest_update:
            return
        means = self._accumulator.take_means(self.world)
        metrics = self.stepper.objective.metrics(means, self.state.progress) | self._latest_update
        metrics["collapsed"] = int(self.stepper.objective.collapse(metrics) is not None)
        metrics["skipped"] = self.state.progress.skipped
        if self.stepper.loss_scale:
            metrics["loss_scale"] = self.stepper.scale
        self._latest_update = {}
        self._reporter.report("train", self.state.progress, metrics)
        self.health.check_collapse(metrics)

    def _validate(self) -> float | None:
        """The loss, or `None` on a stop."""
        progress = self.state.progress
        if (result := validate(self.valid, self.stepper, progress, self._asked_to_stop)) is None:
            return None
        self.health.check_unreadable(result.unreadable)
        if not (metrics := result.metrics):
            return math.nan
        self._reporter.report("valid", progress, metrics)
        for example in self.stepper.objective.take_examples():
            logger.info("  %s", example)
        return metrics["loss"]

    def _save(self, names: list[str]) -> None:
        self._log()  # A resumed run could not log the updates since the last line.
        self.saver.save(names)
        # The write before this one may hold the main rank up for longer than NCCL would wait for gradients.
        self._while_saving.sum(0)
        self._saved_at = time.monotonic()

    def _asked_to_stop(self) -> bool:
        return self.world.sum(bool(self.stop_request))[0] > 0

    def _timer_is_due(self) -> bool:
        return 0 < 60 * self.experiment.config.save_every_minutes <= time.monotonic() - self._saved_at
