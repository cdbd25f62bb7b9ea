"""The Zipformer's normalisation."""

import torch
from torch import Tensor, nn

from earful.layers.blocks import block
from earful.layers.regularisers import softly_limited
from earful.layers.timetable import Timetable


class BiasNorm(nn.Module):
    """x · exp(log_scale) / rms(x − bias). Unlike LayerNorm it keeps some information about a frame's size."""

    def __init__(self, width: int, timetable: Timetable) -> None:
        super().__init__()
        self.timetable = timetable
        self.log_scale = nn.Parameter(torch.tensor(1.0))
        self.bias = nn.Parameter(1e-4 * torch.randn(width))

    def forward(self, x: Tensor) -> Tensor:
        gain = softly_limited(self.log_scale, -1.5, 1.5, self.timetable, self.training).exp()
        return _normalise(x, self.bias, gain)


@block
def _normalise(x: Tensor, bias: Tensor, gain: Tensor) -> Tensor:
    return x * ((x - bias).square().mean(-1, keepdim=True).rsqrt() * gain)
