"""Passes before the first update. They change no weight and involve no other rank."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch

from earful.batch import Batch
from earful.progress import Progress
from earful.training.step import Stepper

_COPIES_FOR_MOMENTS = 2


def trial_pass(
    stepper: Stepper, batch: Batch, progress: Progress, costliest: bool = True, weight: float = 1.0
) -> None:
    """Leave the gradient of `weight` × the loss per target. No layer is dropped, and see `ForwardContext`."""
    count = max(1, batch.targets.count) * stepper.scale / weight
    stepper.accumulate([batch], count, progress, alone=True, costliest=costliest)


def unfrozen(stepper: Stepper, progress: Progress) -> Progress:
    """As late in the run as it takes for every trainable parameter to train."""
    return replace(progress, updates=sys.maxsize) if stepper.objective.partly_frozen(progress) else progress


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
