"""Recording what a block of code asks of a GPU: each launch, with its memory traffic and its products."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

_NO_KERNEL = ("empty", "new_empty", "_unsafe_view", "_reinterpret_tensor", "_local_scalar_dense")


@dataclass(frozen=True)
class Launch:
    """One of torch's operations, or one kernel that the compiler generated."""

    name: str
    kind: str  # generated, product, attention, grouped, depthwise or other
    bytes: int  # All its inputs and outputs, once each. A generated kernel that reads a slice counts all.
    flops: int  # Of matrix products, convolutions and attention.


@contextmanager
def recording() -> Iterator[list[Launch]]:
    launches: list[Launch] = []
    run = CachingAutotuner.run

    def run_generated(kernel: Any, *arguments: Any, **options: Any) -> Any:
        pairs = zip(kernel.triton_meta["signature"], arguments, strict=False)
        moved = sum(_size(argument) * (2 if name.startswith("in_out") else 1) for name, argument in pairs)
        launches.append(Launch(kernel.inductor_meta["kernel_name"], "generated", moved, 0))
        return run(kernel, *arguments, **options)

    with mock.patch.object(CachingAutotuner, "run", run_generated), _Operations(launches):
        yield launches


class _Operations(TorchDispatchMode):
    def __init__(self, launches: list[Launch]) -> None:
        super().__init__()
        self.launches = launches

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Otherwise compiled methods would run eagerly while we watch."""
        return True

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = operation(*args, **kwargs)
        packet = operation.overloadpacket
        if operation.is_view or packet.__name__.startswith(_NO_KERNEL):
            return result
        inputs = [args, {name: value for name, value in kwargs.items() if name != "out"}]
        if moved := sum(map(_size, tree_leaves([inputs, result]))):
            flops = _flops(packet, args, result)
            kind = _kind(packet.__name__, args) if flops else "other"
            self.launches.append(Launch(packet.__name__, kind, moved, flops))
        return result


def _size(value: Any) -> int:
    """Zero for whatever is not on the GPU. An expanded axis takes no room."""
    if not (isinstance(value, Tensor) and value.is_cuda):
        return 0
    stored = [size for size, stride in zip(value.shape, value.stride(), strict=True) if stride]
    return torch.Size(stored).numel() * value.element_size()


def _flops(packet: Any, args: Any, result: Any) -> int:
    if packet is torch.ops.aten.convolution_backward:  # torch's formula overlooks the groups.
        gradient, _, weight = args[:3]
        return 2 * gradient.numel() * weight[0].numel() * sum(args[-1][:2])
    return flop_registry[packet](*args, out_val=result) if packet in flop_registry else 0


def _kind(name: str, args: Any) -> str:
    if "attention" in name:
        return "attention"
    if not name.startswith("convolution"):
        return "product"
    weight, groups = (args[2], args[-2]) if name.endswith("backward") else (args[1], args[-1])
    if groups == 1:
        return "product"
    return "depthwise" if weight.size(1) == 1 else "grouped"
