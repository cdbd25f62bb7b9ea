"""The Zipformer's activations: softplus(x − shift) − 0.08 x − offset."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from earful.layers.precision import without_autocast

_LEAK = 0.08


class _Swoosh(torch.autograd.Function):
    """Keeps only its input for the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, shift: float, offset: float) -> Tensor:
        ctx.save_for_backward(x)
        ctx.shift = shift
        with without_autocast(x.device):
            # SwooshR's terms nearly cancel around 0, which half precision cannot resolve.
            wide = x.to(torch.promote_types(x.dtype, torch.float32)) if offset > 0.1 else x
            y = F.softplus(wide - shift).sub_(wide, alpha=_LEAK).sub_(offset).to(x.dtype)
        # Compiled, torch 2.11 loses the gradient of a result that is also an intermediate. The copy is fused.
        return y.clone() if torch.compiler.is_compiling() else y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        (x,) = ctx.saved_tensors
        return (x - ctx.shift).sigmoid_().sub_(_LEAK).mul_(grad), None, None


def swoosh_l(x: Tensor) -> Tensor:
    return _Swoosh.apply(x, 4.0, 0.035)


def swoosh_r(x: Tensor) -> Tensor:
    return _Swoosh.apply(x, 1.0, 0.313261687)
