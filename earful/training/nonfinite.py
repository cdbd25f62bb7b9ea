"""Finding the module in which a NaN or an infinity first appears."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import fields, is_dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.autograd.graph import Node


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


class NonFiniteProbe:
    """Gives each node of the autograd graph to the innermost module that made it.

    So a backward overflow is blamed on the right module even where gradients of several branches meet.
    """

    def __init__(self) -> None:
        self.finding: str | None = None
        self._running: list[str] = []
        self._claimed: set[Node] = set()

    @contextmanager
    def watching(self, model: nn.Module) -> Iterator["NonFiniteProbe"]:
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
