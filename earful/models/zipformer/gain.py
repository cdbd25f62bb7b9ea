"""Larger initial weights, for a Zipformer without its regularisers.

Swoosh has a slope of 0.2 or less around 0, so the published initial weights pass on almost no signal, and
it is the Balancers that raise it. Without them a short run spends most of its updates on a plateau.
"""

import torch
from torch import nn


@torch.no_grad()
def amplify(gains: dict[nn.Linear | nn.Conv1d | nn.Conv2d, float]) -> None:
    for layer, gain in gains.items():
        layer.weight.mul_(gain)
