"""ScaleGrad: the identity, with a multiplied gradient."""

from typing import Any

import torch
from torch import Tensor


class _ScaleGrad(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, factor: float) -> Tensor:
        ctx.factor = factor
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad * ctx.factor, None


def scale_grad(x: Tensor, factor: float) -> Tensor:
    """Multiply the gradient of `x` by `factor`.

    Use it only where the graph is purely sequential. On one of two parallel branches it would
    change the direction of the gradients upstream, not just their size.
    """
    return x if factor == 1 or not x.requires_grad else _ScaleGrad.apply(x, factor)
