"""Dropout, with the best source of random numbers for the device."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

_LEVELS = 2**16


def dropout(x: Tensor, p: float, training: bool) -> Tensor:
    if not training or p == 0:
        return x
    if x.device.type != "cpu" or torch.compiler.is_compiling():
        return F.dropout(x, p)
    # torch's Bernoulli sampler takes a tenth of a CPU step; 16 raw bits per element are nearly free.
    # Seeding from torch keeps `torch.manual_seed` and activation checkpointing in charge.
    generator = np.random.SFC64(int(torch.randint(2**62, (), device="cpu")))
    bits = generator.random_raw((x.numel() + 3) // 4).view(np.uint16)[: x.numel()]
    dropped = min(round(p * _LEVELS), _LEVELS - 1)
    keep = torch.from_numpy((bits >= dropped).view(np.uint8)).view(x.shape)
    return (x * keep).mul_(_LEVELS / (_LEVELS - dropped))


def chance(probability: float) -> bool:
    """Drawn on the host, so that a GPU never has to be waited for."""
    return probability > 0 and torch.rand((), device="cpu").item() < probability
