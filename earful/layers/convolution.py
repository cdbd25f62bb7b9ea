"""Convolution along time without leaving the (batch, time, channels) layout."""

import torch
import torch.nn.functional as F
from torch import Tensor


def convolve_time(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: int = 1, padding: int = 0, groups: int = 1
) -> Tensor:
    """`F.conv1d` for channels-last input and output. `weight` has Conv1d's shape.

    oneDNN and cuDNN are fastest in this layout, but torch offers it only for 2-D convolutions.
    """
    image = x.unsqueeze(1).permute(0, 3, 1, 2)  # (batch, channels, 1, time), without a copy
    kernel = weight.unsqueeze(2).contiguous(memory_format=torch.channels_last)
    return (
        F.conv2d(image, kernel, bias, (1, stride), (0, padding), groups=groups).permute(0, 2, 3, 1).squeeze(1)
    )
