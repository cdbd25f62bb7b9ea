"""The Zipformer's activations, normalisation and initial scales. icefall has them in its scaling.py."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from earful.layers.dropout import dropout
from earful.layers.precision import without_autocast
from earful.models.zipformer.regularisers import SoftLimit
from earful.models.zipformer.schedules import PassState, Schedules

_LEAK = 0.08


class _Swoosh(torch.autograd.Function):
    """softplus(x − shift) − 0.08 x − offset. It keeps only its input for the backward pass."""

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


class BiasNorm(nn.Module):
    """x · exp(log_scale) / rms(x − bias). Unlike LayerNorm it keeps some information about a frame's size."""

    def __init__(self, width: int, schedules: Schedules) -> None:
        super().__init__()
        self.log_scale = nn.Parameter(torch.tensor(1.0))
        self.bias = nn.Parameter(1e-4 * torch.randn(width))
        self.limit = SoftLimit(schedules, -1.5, 1.5)

    def forward(self, x: Tensor, state: PassState) -> Tensor:
        gain = self.limit(self.log_scale, state).exp()
        return x * ((x - self.bias).square().mean(-1, keepdim=True).rsqrt() * gain)


def scaled_linear(inputs: int, outputs: int, scale: float, bias: bool = True) -> nn.Linear:
    """`scale` affects the initial values only."""
    linear = nn.Linear(inputs, outputs, bias)
    with torch.no_grad():
        linear.weight.mul_(scale)
        if bias:
            linear.bias.uniform_(-0.1 * scale, 0.1 * scale)
    return linear


@torch.no_grad()
def amplify(gains: dict[nn.Linear | nn.Conv1d | nn.Conv2d, float]) -> None:
    """Larger initial weights, for a Zipformer without its regularisers.

    Swoosh has a slope of 0.2 or less around 0, so the published weights pass on almost no signal, and it is
    the Balancers that raise it. Without them a short run spends most of its updates on a plateau.
    """
    for layer, gain in gains.items():
        layer.weight.mul_(gain)


def dropout_over_time(x: Tensor, p: float, training: bool) -> Tensor:
    """One draw per row and channel of `x`, (batch, time, channels)."""
    if not training or p == 0:
        return x
    return x * dropout(x.new_ones(x.size(0), 1, x.size(2)), p, training)


def add_branch(x: Tensor, branch: Tensor, kept: Tensor | None) -> Tensor:
    return x + branch if kept is None else torch.addcmul(x, branch, kept)
