"""Watches a run while it trains, and stops it if experiment/health.py finds that it has failed.

All ranks see the same metrics, so they stop together.
"""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass

import numpy as np
import torch

from earful.batch import Batch
from earful.data.cuts import CutTable, among
from earful.data.index import key_of
from earful.errors import UserError, some_of
from earful.experiment.checkpoint import write_checkpoint
from earful.io import atomic
from earful.settings import Settings, setting
from earful.training.checkpointing import RunState, Saver
from earful.training.diagnostics import NonFiniteProbe
from earful.training.step import UpdateResult

logger = logging.getLogger(__name__)

_FAULT_WINDOW = 100
_UPDATES_TO_GET_A_GRADIENT = 20


@dataclass(frozen=True)
class HealthConfig(Settings):
    """Health"""

    max_nonfinite: int = setting(
        10,
        f"stop at so many non-finite updates among the last {_FAULT_WINDOW}",
        at_least=1,
        at_most=_FAULT_WINDOW,
    )
    inf_check: bool = setting(
        False,
        "name the module behind every non-finite update; slow",
        needs=("--compile 0", lambda s: not (s.compile is True and s.inf_check)),
    )
    collapse_patience: int = setting(
        5000, "stop after so many collapsed updates in a row; 0 is never", at_least=0
    )
    max_unreadable: int = setting(100, "stop when more cuts than this cannot be read", at_least=0)
    sanity_check: bool = setting(False, "try the largest micro-batches first, to run out of memory early")
    print_diagnostics: bool = setting(False, "print the size of activations, weights and gradients, and stop")


class HealthMonitor:
    def __init__(self, config: HealthConfig, state: RunState, saver: Saver, cuts: CutTable) -> None:
        self.config, self.state, self.saver, self.experiment = config, state, saver, saver.experiment
        self.stepper, self.world = state.stepper, state.stepper.world
        self._unreadable: set[str] = set()
        self._cuts = cuts
        self._unreadable_budget = min(config.max_unreadable, len(cuts) // 2)
        self._faults: list[int] = []  # The attempts that failed.
        self._updates_made = 0
        self._warned_of_collapse = False

    @contextmanager
    def watching(self) -> Iterator[NonFiniteProbe]:
        """Spans an update. Only with --inf-check does the probe see anything."""
        probe = NonFiniteProbe()
        with probe.watching(self.stepper.objective) if self.config.inf_check else nullcontext():
            yield probe

    def check_update(
        self, outcome: UpdateResult, probe: NonFiniteProbe, batches: Sequence[Batch], count: float
    ) -> None:
        """Called before the progress counts the update."""
        if outcome.applied:
            self._updates_made += not self.stepper.objective.partly_frozen(self.state.progress)
            if self._updates_made == _UPDATES_TO_GET_A_GRADIENT and self.stepper.never_had_gradient:
                names = some_of(sorted(self.stepper.never_had_gradient), 20)
                logger.warning("These trainable parameters have had no gradient so far: %s.", names)
            return

        attempt = self.state.progress.attempts
        place = next(filter(None, self.world.gather(probe.finding)), None)
        logger.log(
            logging.INFO if outcome.overflow_expected else logging.WARNING,
            "Skipped a non-finite gradient after update %d.%s%s",
            self.state.progress.updates,
            f" It began in {place}." if place else "",
            f" The loss scale is now {self.stepper.scale:g}." if self.stepper.loss_scale else "",
        )
        self._record("skipped", place=place, expected=outcome.overflow_expected)
        if not outcome.overflow_expected:
            self._faults = [earlier for earlier in self._faults if earlier > attempt - _FAULT_WINDOW] + [
                attempt
            ]
            if len(self._faults) >= self.config.max_nonfinite:
                raise UserError(self._autopsy(batches, count))

    def check_unreadable(self, mine: dict[str, str]) -> None:
        """`mine` maps cut ids to what is wrong. Every rank must call it."""
        known = len(self._unreadable)
        for failures in self.world.gather(mine):
            for cut_id in sorted(failures.keys() - self._unreadable):
                self._unreadable.add(cut_id)
                logger.warning("Skipping cut %s, as %s.", cut_id, failures[cut_id])
                self._record("unreadable", cut=cut_id, reason=failures[cut_id])
        if len(self._unreadable) == known:
            return
        cuts, keys = self._cuts, np.array([key_of(cut_id) for cut_id in self._unreadable])
        share = cuts.take(among(cuts.numbers("id_key"), keys)).seconds / cuts.seconds
        if len(self._unreadable) > self._unreadable_budget or share > 0.5:
            raise UserError(
                f"{len(self._unreadable)} cuts cannot be read: {some_of(sorted(self._unreadable))}. They "
                f"hold {share:.1%} of the training audio. The limit is --max-unreadable "
                f"{self.config.max_unreadable}, or half of the cuts or of their audio. Restore the audio "
                "files that the log names, or raise the limit."
            )

    def check_collapse(self, metrics: dict[str, float]) -> None:
        """Warn at half the patience: young models pass through states that look the same."""
        memory, updates = self.state.health, self.state.progress.updates
        diagnosis = self.stepper.objective.collapse(metrics)
        if diagnosis is None or not self.config.collapse_patience:
            memory.pop("collapsed_since", None)
            self._warned_of_collapse = False
            return
        lasted = updates - memory.setdefault("collapsed_since", updates)
        if lasted >= self.config.collapse_patience and self._warned_of_collapse:
            raise UserError(
                f"Stopped, as the model has been collapsed since update {memory['collapsed_since']}. "
                f"{diagnosis} Go back to an earlier checkpoint with other flags, or train on with "
                "--collapse-patience 0."
            )
        if lasted >= self.config.collapse_patience / 2 and not self._warned_of_collapse:
            self._warned_of_collapse = True
            logger.warning("The model looks collapsed, and the run will stop if that lasts. %s", diagnosis)
            self._record("collapsing", since=memory["collapsed_since"], diagnosis=diagnosis)

    def _record(self, event: str, **facts: object) -> None:
        if self.world.is_main:
            self.experiment.record(event, self.state.progress, **facts)

    def _autopsy(self, batches: Sequence[Batch], count: float) -> str:
        """Replay the failed micro-batches under hooks, and save the evidence."""
        folder, mine = self.experiment.folder, None
        self.saver.wait()
        for batch in batches:
            with NonFiniteProbe().watching(self.stepper.objective) as probe:
                self.stepper.accumulate([batch], count, self.state.progress, alone=True)
            if probe.finding:
                mine = probe.finding, batch
                break
        if self.world.is_main:
            write_checkpoint(folder / "bad-model.pt", self.state.to_checkpoint() | {"names": []})
        found = next(filter(None, self.world.gather(mine)), None)
        place, batch = found or ("the sum of the gradients, as each micro-batch alone is finite", batches[0])
        if self.world.is_main:
            with atomic.replacing(folder / "bad-batch.pt") as scratch, scratch.open("wb") as file:
                torch.save(asdict(batch), file)
        healthy = self.world.gather(
            self.experiment.way_back(self._faults[0]) if self.world.is_main else None
        )[0]
        self._record("diverged", place=place, cuts=batch.cut_ids)
        precision = "--precision bf16 or " if self.stepper.loss_scale else ""
        return (
            f"Stopped, as {len(self._faults)} recent updates were non-finite. It begins in {place}.\n"
            f"  Cuts: {some_of(batch.cut_ids, 20)}\n"
            f"  Saved: {folder / 'bad-model.pt'} and {folder / 'bad-batch.pt'}\n"
            f"  Last healthy checkpoint: {healthy}\n"
            f"Go back, and try {precision}a lower learning rate."
        )
