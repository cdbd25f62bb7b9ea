"""The Zipformer's normalisation."""

import torch
from torch import Tensor, nn

from earful.models.zipformer.regularisers import SoftLimit
from earful.models.zipformer.schedules import Moment, Schedules


class BiasNorm(nn.Module):
    """x · exp(log_scale) / rms(x − bias). Unlike LayerNorm it keeps some information about a frame's size."""

    def __init__(self, width: int, schedules: Schedules) -> None:
        super().__init__()
        self.log_scale = nn.Parameter(torch.tensor(1.0))
        self.bias = nn.Parameter(1e-4 * torch.randn(width))
        self.limit = SoftLimit(schedules, -1.5, 1.5)

    def forward(self, x: Tensor, now: Moment) -> Tensor:
        gain = self.limit(self.log_scale, now).exp()
        return x * ((x - self.bias).square().mean(-1, keepdim=True).rsqrt() * gain)
