"""A linear map, with the best kernel for the device."""

import math

import torch
from torch import Tensor, nn

from earful.layers.convolution import convolve_time

_WORTH_REORDERING = 2**18 if torch.backends.mkldnn.is_available() else math.inf  # Weights


class Linear(nn.Linear):
    """For (batch, time, channels)."""

    def forward(self, x: Tensor) -> Tensor:
        plain_fp32 = x.is_cpu and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
        if plain_fp32 and self.weight.numel() >= _WORTH_REORDERING and not torch.compiler.is_compiling():
            # torch gives convolutions to oneDNN and products to MKL, which has half its speed on AMD's CPUs.
            return convolve_time(x, self.weight[..., None], self.bias)
        return super().forward(x)
