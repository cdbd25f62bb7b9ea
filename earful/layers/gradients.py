"""Functions that return their input unchanged, and alter its gradient."""

from typing import Any

import torch
from torch import Tensor

from earful.layers.graph import Number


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


class _PenaliseBeyond(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, limit: float, slope: Number) -> Tensor:
        ctx.save_for_backward(x)
        ctx.limit = limit
        ctx.slope = slope
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        (x,) = ctx.saved_tensors
        beyond = x.hardshrink(ctx.limit).sign_()
        if isinstance(ctx.slope, Tensor):
            return grad.addcmul(beyond, ctx.slope), None, None
        return grad.add(beyond, alpha=ctx.slope), None, None


def penalise_beyond(x: Tensor, limit: float, slope: Number) -> Tensor:
    """Return `x`, and train as if the loss included slope · Σ max(0, |x| − limit).

    To mean the same at any batch size and loss scale, `slope` must include `ForwardContext.loss_weight`.
    """
    return _PenaliseBeyond.apply(x, limit, slope) if x.requires_grad else x
