"""A linear map that starts small."""

import torch
from torch import nn


def scaled_linear(inputs: int, outputs: int, scale: float, bias: bool = True) -> nn.Linear:
    """`scale` affects the initial values only."""
    linear = nn.Linear(inputs, outputs, bias)
    with torch.no_grad():
        linear.weight.mul_(scale)
        if bias:
            linear.bias.uniform_(-0.1 * scale, 0.1 * scale)
    return linear
