"""The sizes that a GPU's tensor cores take. Other sizes are padded with zeros, which change no result."""

import torch


def has_tensor_cores(device: torch.device) -> bool:
    """`meta` stands in for a GPU."""
    return device.type != "cpu"


def aligned(size: int, tile: int, device: torch.device) -> int:
    """The next multiple of `tile` or, below it, the next power of two. So never twice `size`."""
    if not has_tensor_cores(device):
        return size
    return -(-size // tile) * tile if size > tile else 1 << (size - 1).bit_length()
