"""Passes before the first update. They change no weight and involve no other rank."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch

from earful.batch import Batch
from earful.training.step import Stepper

_COPIES_FOR_MOMENTS = 2


def rehearse(stepper: Stepper, batch: Batch, costliest: bool = True, weight: float = 1.0) -> None:
    """Leave the gradient of `weight` × the loss per target. No layer is dropped, and see `Clock`."""
    clock = stepper.objective.clock
    clock.costliest = costliest
    try:
        stepper.accumulate([batch], max(1, batch.targets.count) * stepper.scale / weight, alone=True)
    finally:
        clock.costliest = None


@contextmanager
def unfrozen(stepper: Stepper) -> Iterator[None]:
    """As late in the run, when every trainable parameter trains."""
    clock = stepper.objective.clock
    now = clock.progress
    if stepper.objective.partly_frozen:
        clock.progress = replace(now, updates=sys.maxsize)
    try:
        yield
    finally:
        clock.progress = now


@contextmanager
def room_for_updates(stepper: Stepper) -> Iterator[None]:
    """Occupy what an update needs besides one pass.

    That is the gradients of earlier micro-batches, DDP's buckets, and the moments if they do not exist yet.
    """
    copies = 1 + (stepper.world.size > 1) + _COPIES_FOR_MOMENTS * (not stepper.optimizer.state)
    held = [parameter.new_empty(copies, parameter.numel()) for parameter in stepper.parameters.values()]
    try:
        yield
    finally:
        held.clear()
        stepper.clear_gradients()


def release_memory() -> None:
    """NCCL allocates outside torch's cache. Call it when no exception is alive, as those hold activations."""
    gc.collect()
    torch.cuda.empty_cache()
