"""Dropping a whole branch, or a channel for all of its time."""

import torch
from torch import Tensor

from earful.layers.dropout import dropout


def dropout_over_time(x: Tensor, p: float, training: bool) -> Tensor:
    """One draw per row and channel of `x`, (batch, time, channels)."""
    if not training or p == 0:
        return x
    return x * dropout(x.new_ones(x.size(0), 1, x.size(2)), p, training)


def add_branch(x: Tensor, branch: Tensor, kept: Tensor | None) -> Tensor:
    return x + branch if kept is None else torch.addcmul(x, branch, kept)
