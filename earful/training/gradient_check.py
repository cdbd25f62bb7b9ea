"""Whether compiled graphs give the gradients of the eager model.

In half precision the two round differently, by an amount that depends on the weights and on the layer. So
both are compared with float32, and the compiled gradient may be a few times as far from it as the eager one.
"""

import statistics
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from earful.batch import Batch
from earful.training.graphs import Graphs
from earful.training.rehearsal import rehearse
from earful.training.step import Stepper

_ROUNDING_MARGIN = 4
_TOLERANCE = 0.02  # Besides that. At a Balancer's limit, rounding decides whether it alters a channel.
_NEGLIGIBLE = 1e-5  # Of the whole gradient's norm.
_FEWEST_ELEMENTS = 16  # The rounding error of fewer is too erratic to judge by, so they are pooled.
_POOL = "the smallest parameters"
_FP16_STEP = 16

Gradients = dict[str, Tensor]


def find_difference(stepper: Stepper, graphs: Graphs, batch: Batch) -> str | None:
    """Describe the worst gradient that differs, with and without the costly regularisers."""
    with _without_draws(stepper, graphs):
        for costliest in (True, False):
            if difference := _compare(stepper, graphs, batch, costliest):
                return difference
    return None


def _compare(stepper: Stepper, graphs: Graphs, batch: Batch, costliest: bool) -> str | None:
    def gradients() -> Gradients:
        rehearse(stepper, batch, costliest, weight)
        return _on_host(stepper)

    weight = stepper.scale
    while not _finite(eager := gradients()):
        if weight <= 1:
            return "the eager gradients are not finite, so the compiled ones cannot be checked"
        weight /= _FP16_STEP
    exact, precision = eager, stepper.dtype
    if precision != torch.float32:
        try:
            stepper.dtype = torch.float32
            exact = gradients()
        finally:
            stepper.dtype = precision
    with graphs.in_use():
        rehearse(stepper, batch, costliest, weight)  # Tuning a new kernel might use up random numbers.
        compiled = gradients()

    sizes = {name: _norm(gradient) for name, gradient in exact.items()}
    rounding = {name: _norm(eager[name] - exact[name]) for name in exact}
    usual = statistics.median([rounding[name] / size for name, size in sizes.items() if size] or [0])
    floor = _NEGLIGIBLE * _norm(torch.tensor(list(sizes.values())))
    excess = {}
    for name, size in sizes.items():
        allowed = _ROUNDING_MARGIN * max(rounding[name], usual * size) + _TOLERANCE * size + floor
        if not compiled[name].isfinite().all():
            return f"the compiled gradient of {name} is not finite"
        if (error := _norm(compiled[name] - exact[name])) > allowed:
            excess[name] = error / max(size, floor, torch.finfo().tiny)
    if not excess:
        return None
    worst = max(excess, key=excess.__getitem__)
    return (
        f"{len(excess)} compiled gradients differ from the eager ones, that of {worst} by {excess[worst]:.0%}"
    )


@contextmanager
def _without_draws(stepper: Stepper, graphs: Graphs) -> Iterator[None]:
    """Dropout inside a graph is off. All other draws are made outside, and are the same in every pass."""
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


def _finite(gradients: Gradients) -> bool:
    return all(gradient.isfinite().all() for gradient in gradients.values())


def _norm(tensor: Tensor) -> float:
    return torch.linalg.vector_norm(tensor, dtype=torch.float64).item()
