"""The mark on the methods that can be compiled whole. It changes nothing: training/graphs.py acts on it.

A whole model would not do, as LayerDrop and the regularisers decide on the host, anew for each micro-batch.
A marked method decides nothing, so one graph serves every layer of its size, and every length.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

Method = TypeVar("Method", bound=Callable[..., Any])
Number = float | Tensor  # An argument that changes during a run: a float, which a graph gets as a tensor.


@dataclass(frozen=True)
class Mark:
    draws: bool


def one_graph(draws: bool = False) -> Callable[[Method], Method]:
    """Whatever changes from call to call must be a positional argument, and the first must be a tensor.

    A tensor may vary along its first two axes. Floats and numpy arrays become tensors. Each value of
    anything else, such as a bool or `None`, gets a graph of its own.

    `draws` says that the method has dropout. On a GPU its masks differ from one precision to another.
    """

    def mark(method: Method) -> Method:
        method.graph_mark = Mark(draws)  # type: ignore[attr-defined]
        return method

    return mark


def marked_methods(owner: type) -> dict[str, Mark]:
    members = {name: member for base in reversed(owner.__mro__) for name, member in vars(base).items()}
    marks = {name: getattr(member, "graph_mark", None) for name, member in members.items()}
    return {name: mark for name, mark in marks.items() if isinstance(mark, Mark)}


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """The host does not wait for the copy."""
    tensor = torch.from_numpy(array)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)
