"""Looking into a model with hooks: where a NaN first appears, and the table of --print-diagnostics."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, fields, is_dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.autograd.graph import Node

from earful.batch import Batch
from earful.progress import Progress
from earful.training.step import Stepper

_COLUMNS = ("output", "output grad", "weight", "weight grad")


def float_tensors(value: Any) -> Iterator[Tensor]:
    """Those in a module's input or output, however it is packed."""
    if is_dataclass(value):
        value = [getattr(value, field.name) for field in fields(value)]
    if isinstance(value, tuple | list):
        for item in value:
            yield from float_tensors(item)
    elif isinstance(value, Tensor) and value.is_floating_point():
        yield value


def _all_finite(value: Any) -> bool:
    return all(tensor.isfinite().all() for tensor in float_tensors(value))


class NonFiniteWatcher:
    """Gives each node of the autograd graph to the innermost module that made it.

    So a backward overflow is blamed on the right module even where gradients of several branches meet.
    """

    def __init__(self) -> None:
        self.finding: str | None = None
        self._running: list[str] = []
        self._claimed: set[Node] = set()

    @contextmanager
    def watching(self, model: nn.Module) -> Iterator["NonFiniteWatcher"]:
        with ExitStack() as hooks:
            for name, module in model.named_modules():
                label = f"{name or 'the loss'} ({type(module).__name__})"
                hooks.enter_context(module.register_forward_pre_hook(partial(self._enter, label)))
                hooks.enter_context(module.register_forward_hook(self._leave, always_call=True))
            yield self
        self._claimed.clear()

    def _enter(self, label: str, module: nn.Module, inputs: Any) -> None:
        if self._running:
            self._inspect(inputs)  # The caller computed them.
        else:
            self._claimed.clear()
            if not _all_finite(inputs):
                self._found("the audio itself")
        self._running.append(label)
        if not _all_finite(list(module.parameters(recurse=False))):
            self._found(f"the weights of {label}")

    def _leave(self, module: nn.Module, inputs: Any, output: Any) -> None:
        self._inspect(output)
        self._running.pop()

    def _inspect(self, value: Any) -> None:
        label = self._running[-1]
        if not _all_finite(value):
            self._found(f"the forward pass of {label}")
        nodes = [tensor.grad_fn for tensor in float_tensors(value)]
        while nodes:
            node = nodes.pop()
            if node is not None and node.next_functions and node not in self._claimed:
                self._claimed.add(node)
                node.register_hook(partial(self._check_gradients, label))
                nodes += [earlier for earlier, _ in node.next_functions]

    def _check_gradients(self, label: str, produced: Any, received: Any) -> None:
        if self.finding is None and not _all_finite(produced):
            self._found(f"the backward pass of {label}")

    def _found(self, place: str) -> None:
        self.finding = self.finding or place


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
    while (
        stepper.loss_scale and not stepper.loss_scale.exhausted and not stepper.finish_gradients().isfinite()
    ):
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
