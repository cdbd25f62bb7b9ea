"""Dropout, with the best source of random numbers for the device."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

_LEVELS = 2**16


def dropout(x: Tensor, p: float, training: bool) -> Tensor:
    if not training or p == 0:
        return x
    if x.device.type != "cpu":
        return F.dropout(x, p)
    dropped = min(round(p * _LEVELS), _LEVELS - 1)
    return (x * _keep_mask(x.detach(), dropped)).mul_(_LEVELS / (_LEVELS - dropped))


@torch.library.custom_op("earful::keep_mask", mutates_args=(), tags=[torch.Tag.nondeterministic_seeded])
def _keep_mask(x: Tensor, dropped: int) -> Tensor:
    """An operator, so that a graph draws the same mask. Taking `x` keeps a graph's draws in their order."""
    # torch's Bernoulli sampler takes a tenth of a CPU step; 16 raw bits per element are nearly free.
    # Seeding from torch keeps `torch.manual_seed` and activation checkpointing in charge.
    generator = np.random.SFC64(int(torch.randint(2**62, (), device="cpu")))
    bits = generator.random_raw((x.numel() + 3) // 4).view(np.uint16)[: x.numel()]
    return torch.from_numpy((bits >= dropped).view(np.uint8).reshape(x.shape))


_keep_mask.register_fake(lambda x, dropped: x.new_empty(x.shape, dtype=torch.uint8))


def chance(probability: float) -> bool:
    """Drawn on the host, so that a GPU never has to be waited for."""
    return probability > 0 and torch.rand((), device="cpu").item() < probability
