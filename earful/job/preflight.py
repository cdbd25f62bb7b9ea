"""What a run tries on its own data before the first update."""

import logging
from dataclasses import replace
from pathlib import Path

from earful.config import Values
from earful.data.loader import Loader
from earful.data.plan import largest_batches, typical_batches
from earful.job.settings import FULL_SIZE
from earful.training.compiling import switch_to_graphs
from earful.training.rehearsal import rehearse, release_memory, room_for_updates, unfrozen
from earful.training.signals import StopRequest
from earful.training.step import Stepper
from earful.training.world import World

logger = logging.getLogger(__name__)

_SHAPES_ON_A_CPU = 4  # A pass takes long there, and no kernel is planned per shape.


def try_largest_batches(stepper: Stepper, train: Loader) -> None:
    with room_for_updates(stepper), unfrozen(stepper):
        for share in train.shares(largest_batches(train.plan(0, 0))):
            rehearse(stepper, share.batches[0])
    release_memory()
    logger.info("The largest micro-batches fit in memory.")


def wants_graphs(values: Values, world: World) -> bool:
    if values["compile"] != "auto":
        return values["compile"]
    return world.device.type == "cuda" and values["preset"] in FULL_SIZE and not values["inf_check"]


def compile_for(stepper: Stepper, train: Loader, cache: Path, stop_request: StopRequest) -> None:
    plan = typical_batches(train.plan(0, 0))
    if stepper.world.device.type == "cpu":
        plan = [*plan[: -1 : max(1, len(plan) // (_SHAPES_ON_A_CPU - 1))], plan[-1]]
    sample = replace(plan[0], rows=plan[0].rows[: max(2, len(plan[0].rows) // 3)])
    batches = (share.batches[0] for share in train.shares([sample, *plan]))
    switch_to_graphs(stepper, next(batches), batches, cache, stop_request)
