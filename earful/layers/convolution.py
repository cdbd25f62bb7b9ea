"""Convolution along time in the (batch, time, channels) layout, at sizes that suit a GPU's tensor cores."""

import torch
import torch.nn.functional as F
from torch import Tensor

_GROUP_TILE = 64  # With groups of 48 channels, cuDNN's forward pass does not use the tensor cores.


def has_tensor_cores(device: torch.device) -> bool:
    """`meta` stands in for a GPU."""
    return device.type != "cpu"


def aligned(size: int, tile: int, device: torch.device) -> int:
    """The next multiple of `tile` or, below it, the next power of two. So never twice `size`."""
    if not has_tensor_cores(device):
        return size
    return -(-size // tile) * tile if size > tile else 1 << (size - 1).bit_length()


def convolve_time(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: int = 1, padding: int = 0, groups: int = 1
) -> Tensor:
    """`F.conv1d` for channels-last input and output. `weight` has Conv1d's shape.

    oneDNN and cuDNN are fastest in this layout, but torch offers it only for 2-D convolutions.
    """
    image = x.unsqueeze(1).permute(0, 3, 1, 2)  # (batch, channels, 1, time), without a copy
    # `contiguous` would leave a depthwise kernel as it is, and the compiler would then transpose the image.
    kernel = weight.unsqueeze(2).to(memory_format=torch.channels_last)
    return (
        F.conv2d(image, kernel, bias, (1, stride), (0, padding), groups=groups).permute(0, 2, 3, 1).squeeze(1)
    )


def convolve_groups(x: Tensor, weight: Tensor, bias: Tensor, padding: int, groups: int) -> Tensor:
    """`convolve_time` with as many channels out as in, and with groups of a size that suits the device."""
    size = weight.size(1)
    spare = aligned(size, _GROUP_TILE, x.device) - size
    if not spare:
        return convolve_time(x, weight, bias, padding=padding, groups=groups)
    x, bias = (F.pad(part.unflatten(-1, (groups, size)), (0, spare)).flatten(-2) for part in (x, bias))
    weight = F.pad(weight.unflatten(0, (groups, size)), (0, 0, 0, spare, 0, spare)).flatten(0, 1)
    wide = convolve_time(x, weight, bias, padding=padding, groups=groups)
    return wide.unflatten(-1, (groups, -1))[..., :size].flatten(-2)
