"""A penalty on very large activations, added straight to their gradient."""

from typing import Any

import torch
from torch import Tensor


class _PenaliseBeyond(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, limit: float, slope: float) -> Tensor:
        ctx.save_for_backward(x)
        ctx.limit, ctx.slope = limit, slope
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        (x,) = ctx.saved_tensors
        return grad.add(x.hardshrink(ctx.limit).sign_(), alpha=ctx.slope), None, None


def penalise_beyond(x: Tensor, limit: float, slope: float) -> Tensor:
    """Return `x`, and train as if the loss included slope · Σ max(0, |x| − limit).

    To mean the same at any batch size and loss scale, `slope` must include `Clock.loss_weight`.
    """
    return _PenaliseBeyond.apply(x, limit, slope) if x.requires_grad else x
