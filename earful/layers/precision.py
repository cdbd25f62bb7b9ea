"""Keeping norms and losses in float32 under mixed precision."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    return nullcontext() if device.type == "meta" else torch.autocast(device.type, enabled=False)


class LayerNorm(nn.LayerNorm):
    """Works in the type of its weights on every device. Autocast does that only on CUDA."""

    def forward(self, x: Tensor) -> Tensor:
        return F.layer_norm(x.to(self.weight.dtype), self.normalized_shape, self.weight, self.bias, self.eps)


def standardise_channels(x: Tensor) -> Tensor:
    """A LayerNorm without parameters. Its kernels add up in float32 whatever the type."""
    return F.layer_norm(x, x.shape[-1:])
