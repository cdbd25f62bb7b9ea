"""--print-diagnostics: the size of each module's activations, weights and gradients."""

import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn

from earful.batch import Batch
from earful.progress import Progress
from earful.training.nonfinite import float_tensors
from earful.training.step import Stepper

_COLUMNS = ("output", "output grad", "weight", "weight grad")


@dataclass
class _Size:
    squares: float = 0.0
    count: int = 0
    peak: float = 0.0

    def add(self, tensor: Tensor, scale: float = 1.0) -> None:
        values = tensor.detach().float().abs() / scale  # The squares of fp16 values overflow fp16.
        self.squares += values.square().sum().item()
        self.count += values.numel()
        self.peak = max(self.peak, values.nan_to_num(math.inf, math.inf).max().item())

    def __str__(self) -> str:
        return (
            f"{math.sqrt(self.squares / self.count):9.2e} {self.peak:9.2e}"
            if self.count
            else f"{'-':>9} {'-':>9}"
        )


def diagnostics_table(stepper: Stepper, batches: Sequence[Batch], progress: Progress) -> str:
    """Gradients are those of the loss per target, without the loss scale. No weight changes."""
    sizes = _measure(stepper, batches, progress)
    while stepper.loss_scale and not stepper.loss_scale.exhausted and not stepper.gradient_norm().isfinite():
        stepper.loss_scale.record(finite=False)
        sizes = _measure(stepper, batches, progress)
    names = [name for name, _ in stepper.objective.named_modules() if name in sizes]
    width = max(map(len, names))
    rows = [
        ("", [f"{column:>19}" for column in _COLUMNS]),
        ("module", [f"{'rms':>9} {'max':>9}"] * len(_COLUMNS)),
        *((name, [str(sizes[name][column]) for column in _COLUMNS]) for name in names),
    ]
    return "\n".join("   ".join([name.ljust(width), *cells]) for name, cells in rows)


def _measure(stepper: Stepper, batches: Sequence[Batch], progress: Progress) -> dict[str, dict[str, _Size]]:
    sizes: dict[str, dict[str, _Size]] = defaultdict(lambda: defaultdict(_Size))

    def record(name: str, module: nn.Module, inputs: Any, output: Any) -> None:
        for tensor in list(float_tensors(output))[:1]:
            sizes[name]["output"].add(tensor)
            if tensor.requires_grad:
                tensor.register_hook(partial(sizes[name]["output grad"].add, scale=stepper.scale))

    modules = {
        name: m for name, m in stepper.objective.named_modules() if name and not isinstance(m, nn.Identity)
    }
    with ExitStack() as hooks:
        for name, module in modules.items():
            hooks.enter_context(module.register_forward_hook(partial(record, name)))
        count = max(1, sum(batch.targets.count for batch in batches))
        stepper.accumulate(batches, count, progress, alone=True)
    for name, module in modules.items():
        for parameter in module.parameters(recurse=False):
            sizes[name]["weight"].add(parameter)
            if parameter.grad is not None:
                sizes[name]["weight grad"].add(parameter.grad, stepper.scale)
    return sizes
