"""What a run tries on its own data before the first update."""

import logging
from dataclasses import replace
from pathlib import Path

from earful.config.components import FULL_SIZE
from earful.config.run import Run
from earful.data.loader import Loader
from earful.data.plan import largest_batches, typical_batches
from earful.runtime.signals import StopRequest
from earful.runtime.world import World
from earful.training.compiling.switch import switch_to_graphs
from earful.training.rehearsal import release_memory, room_for_updates, trial_pass, unfrozen
from earful.training.state import RunState

logger = logging.getLogger(__name__)

_SHAPES_ON_A_CPU = 4  # A pass takes long there, and no kernel is planned per shape.


def try_largest_batches(state: RunState, train: Loader) -> None:
    stepper = state.stepper
    with room_for_updates(stepper):
        for share in train.shares(largest_batches(train.plan(0, 0))):
            trial_pass(stepper, share.batches[0], unfrozen(stepper, state.progress))
    release_memory()
    logger.info("The largest micro-batches fit in memory.")


def wants_graphs(run: Run, world: World) -> bool:
    if run.step.compile != "auto":
        return bool(run.step.compile)
    return world.device.type == "cuda" and run.model.choices.preset in FULL_SIZE and not run.health.inf_check


def compile_for(state: RunState, train: Loader, cache: Path, stop_request: StopRequest) -> None:
    plan = typical_batches(train.plan(0, 0))
    if state.stepper.world.device.type == "cpu":
        plan = [*plan[: -1 : max(1, len(plan) // (_SHAPES_ON_A_CPU - 1))], plan[-1]]
    sample = replace(plan[0], rows=plan[0].rows[: max(2, len(plan[0].rows) // 3)])
    batches = (share.batches[0] for share in train.shares([sample, *plan]))
    switch_to_graphs(state.stepper, next(batches), batches, state.progress, cache, stop_request)
