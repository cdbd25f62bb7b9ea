"""The Zipformer's regularisers. Each is the identity, and in training sometimes alters the gradient.

Their corrections are proportional to the incoming gradient, so no loss scale or normalisation affects them.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from earful.layers.graph import Number
from earful.layers.precision import without_autocast
from earful.models.zipformer.schedules import Gate, PassState, Scheduled, Schedules

Range = tuple[Number, Number]
_TINY = 1e-20
_BALANCER_STRENGTH = 0.04
_USUAL_CHANCE: Scheduled = {0: 0.5, 8000: 0.125}
# The published rule drops to a tenth of this while a tensor is within its limit. That saves time and
# changes little, but it is state that ranks would have to agree on.
_WHITEN_CHANCE = 0.25
_SOFT_LIMIT_CHANCE = 0.6


class _AlterGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, acts: Gate, rule: Callable[..., Tensor], settings: tuple) -> Tensor:
        ctx.save_for_backward(x)
        ctx.acts = acts
        ctx.rule = rule
        ctx.settings = settings
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        (x,) = ctx.saved_tensors
        with without_autocast(grad.device):  # The compiler traces this during the forward pass.
            altered = ctx.rule(x, grad, *ctx.settings).to(grad.dtype)
        return altered if ctx.acts is True else torch.where(ctx.acts, altered, grad), None, None, None


def _log(number: Number) -> Number:
    return number.log() if isinstance(number, Tensor) else math.log(number)


def _side(value: Tensor, low: Number, high: Number) -> Tensor:
    """−1 below the range, 1 above it, and 0 within."""
    return (value > high).float() - (value < low).float()


def balanced_gradient(x: Tensor, grad: Tensor, positive: Range, magnitude: Range) -> Tensor:
    """Push each channel's share of positive values, and its mean magnitude, back into their ranges."""
    # For a normal distribution, these are limits on mean / deviation and on the RMS.
    low, high = (0.8139535143 / 2 * _log((2 * p + 1e-10) / (2 - 2 * p + 1e-10)) for p in positive)
    rms_low, rms_high = (1.25331413732 * size for size in magnitude)
    x, axes = x.float(), tuple(range(x.dim() - 1))
    mean = x.mean(axes)
    square = x.square().mean(axes)
    rms = square.clamp(min=_TINY).sqrt()
    deviation = (square - mean**2).clamp(min=_TINY).sqrt()
    ratio = mean / deviation
    skewed = _side(ratio, low, high)
    sized = _side(rms, rms_low, rms_high)

    # The penalty's gradient is offset + slope · x in each channel. Both are scaled by deviation² / rms
    # here, which cancels below and keeps a constant channel from overflowing.
    variance_share = (deviation / rms) ** 2
    offset = skewed * rms / deviation
    slope = (sized * variance_share - skewed * ratio) / rms
    size = (skewed**2 + (sized * variance_share) ** 2).sqrt().clamp(min=_TINY)
    push = torch.addcmul(offset / size, x, slope / size)
    push.mul_(square - mean**2 > _TINY)  # A constant channel has no direction to be pushed in.
    return torch.addcmul(grad, grad.abs(), push, value=_BALANCER_STRENGTH)


def whitened_gradient(x: Tensor, grad: Tensor, groups: int, limit: Number, strength: float) -> Tensor:
    """Push the covariance of each group of channels towards a multiple of the identity."""
    channels = x.size(-1)
    # In float32: where one direction dominates, the two terms of the push nearly cancel.
    grouped = x.reshape(-1, groups, channels // groups).transpose(0, 1)  # (groups, frames, size)
    centred = grouped - grouped.mean(1, keepdim=True, dtype=torch.float32)
    covariance = centred.mT @ centred
    identity = torch.eye(channels // groups, device=x.device)
    covariance /= (covariance * identity).sum().clamp(min=_TINY)  # The trace is state 1.
    squares = covariance.square().sum()
    covariance -= squares * identity
    push = (centred @ covariance).transpose(0, 1).reshape(x.shape)
    length = strength * torch.linalg.vector_norm(grad, dtype=torch.float32) * (channels * squares >= limit)
    return torch.addcmul(grad, push, length / (push.norm() + _TINY))


def limited_gradient(value: Tensor, grad: Tensor, low: Number, high: float) -> Tensor:
    """Reverse the gradient wherever descent would lead further out of the range."""
    return torch.where(((value < low) & (grad > 0)) | ((value > high) & (grad < 0)), -grad, grad)


class Balancer(nn.Module):
    def __init__(
        self,
        schedules: Schedules,
        positive: tuple[Scheduled, Scheduled],
        magnitude: tuple[Scheduled, Scheduled],
        probability: Scheduled = _USUAL_CHANCE,
    ) -> None:
        super().__init__()
        self.chance = schedules.chance(probability, costly=True)
        self.ranges = [(schedules.value(low), schedules.value(high)) for low, high in (positive, magnitude)]

    def forward(self, x: Tensor, state: PassState) -> Tensor:
        """Channels are the last axis."""
        acts = state.acts(self.chance)
        if acts is False:
            return x
        ranges = tuple((state.value(low), state.value(high)) for low, high in self.ranges)
        return _AlterGradient.apply(x, acts, balanced_gradient, ranges)


class Whiten(nn.Module):
    def __init__(
        self, schedules: Schedules, limit: Scheduled, groups: int = 1, strength: float = 0.01
    ) -> None:
        super().__init__()
        self.chance = schedules.chance(_WHITEN_CHANCE, costly=True)
        self.limit = schedules.value(limit)
        self.groups = groups
        self.strength = strength

    def forward(self, x: Tensor, state: PassState) -> Tensor:
        acts = state.acts(self.chance)
        if acts is False:
            return x
        settings = (self.groups, state.value(self.limit), self.strength)
        return _AlterGradient.apply(x, acts, whitened_gradient, settings)


class SoftLimit:
    """For a parameter."""

    def __init__(self, schedules: Schedules, low: Scheduled, high: float) -> None:
        self.chance = schedules.chance(_SOFT_LIMIT_CHANCE)
        self.low = schedules.value(low)
        self.high = high

    def __call__(self, parameter: Tensor, state: PassState) -> Tensor:
        acts = state.acts(self.chance)
        if acts is False:
            return parameter
        return _AlterGradient.apply(parameter, acts, limited_gradient, (state.value(self.low), self.high))
