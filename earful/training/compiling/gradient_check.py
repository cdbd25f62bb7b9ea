"""Whether compiled graphs give the gradients of the eager model.

In half precision the two round differently, by an amount that depends on the weights and on the layer. So
eager passes in half and in full precision first measure that amount, and graphs may differ by a multiple.
"""

import math
import statistics
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from earful.batch import Batch
from earful.errors import UserError
from earful.progress import Progress
from earful.training.compiling.graphs import Graphs
from earful.training.rehearsal import trial_pass
from earful.training.step import Stepper

_ROUNDING_MARGIN = 4
_TOLERANCE = 0.02  # Besides that. At a Balancer's limit, rounding decides whether it alters a channel.
_NEGLIGIBLE = 1e-4  # Of the whole gradient's norm.
_FEWEST_ELEMENTS = 16  # The rounding error of fewer is too erratic to judge by, so they are pooled.
_POOL = "the smallest parameters"
_FP16_STEP = 16

Gradients = dict[str, Tensor]


def find_difference(
    stepper: Stepper, graphs: Graphs, batch: Batch, sample: Batch, progress: Progress, costliest: bool
) -> str | None:
    """Describe the worst gradient that differs in a training pass, for which the graphs must exist.

    Both passes draw the same numbers. `sample` is small enough for a pass in float32.
    """
    with _without_dropout(stepper, graphs):
        rounding = _rounding(stepper, sample if sample.seconds < batch.seconds else batch, progress)
    eager, weight = _finite_gradients(stepper, batch, progress, costliest)
    with graphs.in_use():
        trial_pass(stepper, batch, progress, costliest, weight)
    return _compare(_on_host(stepper), eager, rounding)


def _rounding(stepper: Stepper, sample: Batch, progress: Progress) -> dict[str, float]:
    """Each eager gradient's relative error, and no less than the median one. Empty in float32."""
    if (precision := stepper.dtype) == torch.float32:
        return {}
    rounded, weight = _finite_gradients(stepper, sample, progress, True)
    try:
        stepper.dtype = torch.float32
        trial_pass(stepper, sample, progress, True, weight)
    finally:
        stepper.dtype = precision
    exact = _on_host(stepper)
    errors = {name: _norm(g - exact[name]) / _norm(g) for name, g in rounded.items() if g.any()}
    usual = statistics.median(errors.values() or [0])
    return {name: max(errors.get(name, 0), usual) for name in exact}


def _compare(compiled: Gradients, eager: Gradients, rounding: dict[str, float]) -> str | None:
    sizes = {name: _norm(gradient) for name, gradient in eager.items()}
    floor = _NEGLIGIBLE * math.hypot(*sizes.values()) + torch.finfo().tiny
    excess = {}
    for name, size in sizes.items():
        if not math.isfinite(error := _norm(compiled[name] - eager[name])):
            return f"the compiled gradient of {name} is not finite"
        if error > (_ROUNDING_MARGIN * rounding.get(name, 0) + _TOLERANCE) * size + floor:
            excess[name] = error / (size + floor)
    if not excess:
        return None
    worst = max(excess, key=excess.__getitem__)
    return f"{len(excess)} compiled gradients differ from eager ones, that of {worst} by {excess[worst]:.0%}"


def _finite_gradients(
    stepper: Stepper, batch: Batch, progress: Progress, costliest: bool
) -> tuple[Gradients, float]:
    """The eager ones, and the loss scale that they have. In fp16 that is lowered until they are finite."""
    weight = max(1, stepper.scale / _FP16_STEP)
    while True:
        trial_pass(stepper, batch, progress, costliest, weight)
        gradients = _on_host(stepper)
        if all(gradient.isfinite().all() for gradient in gradients.values()):
            return gradients, weight
        if weight <= 1:
            raise UserError("the eager gradients are not finite, so the compiled ones cannot be checked")
        weight /= _FP16_STEP


@contextmanager
def _without_dropout(stepper: Stepper, graphs: Graphs) -> Iterator[None]:
    """For eager passes only, as a graph that is compiled meanwhile would never train."""
    stepper.objective.train()
    for part in graphs.drawing:
        part.training = False
    try:
        yield
    finally:
        stepper.objective.train()


def _on_host(stepper: Stepper) -> Gradients:
    gradients = {
        name: torch.zeros(p.numel()) if p.grad is None else p.grad.flatten().to("cpu", copy=True)
        for name, p in stepper.parameters.items()
    }
    small = [gradients.pop(name) for name in list(gradients) if len(gradients[name]) < _FEWEST_ELEMENTS]
    return gradients | ({_POOL: torch.cat(small)} if small else {})


def _norm(tensor: Tensor) -> float:
    return torch.linalg.vector_norm(tensor, dtype=torch.float64).item()
