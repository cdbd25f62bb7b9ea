"""How a Transformer learns where a frame is: convolutions of its input, and a bias on its attention."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from earful.layers.convolution import convolve_groups
from earful.layers.graph import one_graph
from earful.layers.padding import zero_padding
from earful.layers.precision import standardise_channels

_GATE_TERMS = 4


class ConvPosition(nn.Module):
    """x + GELU(conv(x)), with weight norm along the kernel axis."""

    def __init__(self, width: int, kernel: int, groups: int) -> None:
        super().__init__()
        self.groups = groups
        direction = torch.randn(width, width // groups, kernel) * math.sqrt(4 / (kernel * width))
        self.direction = nn.Parameter(direction)
        self.magnitude = nn.Parameter(direction.square().sum((0, 1), keepdim=True).sqrt())
        self.bias = nn.Parameter(torch.zeros(width))

    @one_graph()
    def forward(self, x: Tensor, padding: Tensor | None) -> Tensor:
        x = zero_padding(x, padding)
        weight = self.direction * (self.magnitude * self.direction.square().sum((0, 1), keepdim=True).rsqrt())
        position = convolve_groups(x, weight, self.bias, padding=weight.size(2) // 2, groups=self.groups)
        return x + F.gelu(position[:, : x.size(1)])  # An even kernel gives one frame too many.


class StackedPosition(nn.Module):
    """data2vec's: x + several rounds of convolution, norm and GELU."""

    def __init__(self, width: int, kernel: int, groups: int, depth: int) -> None:
        super().__init__()
        self.groups = groups
        self.convs = nn.ModuleList(nn.Conv1d(width, width, kernel, groups=groups) for _ in range(depth))

    @one_graph()
    def forward(self, x: Tensor, padding: Tensor | None) -> Tensor:
        position = x = zero_padding(x, padding)
        for conv in self.convs:
            assert isinstance(conv, nn.Conv1d) and conv.bias is not None
            position = convolve_groups(
                position, conv.weight, conv.bias, conv.weight.size(2) // 2, self.groups
            )
            position = zero_padding(F.gelu(standardise_channels(position[:, : x.size(1)])), padding)
        return x + position


class Distances(NamedTuple):
    places: Tensor  # (batch or 1, frames): where each frame is in its clip.
    slopes: Tensor  # (heads,)

    def scores(self) -> Tensor:
        distances = (self.places[:, None, :, None] - self.places[:, None, None, :]).abs()
        return distances * -self.slopes[:, None, None]


class Alibi(nn.Module):
    """A penalty in proportion to the distance (Press et al., 2022), with data2vec 2.0's learned scales."""

    slopes: Tensor

    def __init__(self, heads: int) -> None:
        super().__init__()
        self.scales = nn.Parameter(torch.ones(heads))
        whole = 2 ** int(math.log2(heads))  # Further heads take the slopes between these heads'.
        steps = [*range(2, 2 * whole + 1, 2), *range(1, 2 * (heads - whole), 2)]
        slopes = torch.tensor([2 ** (-4 * step / whole) for step in steps], device="cpu")
        self.register_buffer("slopes", slopes, persistent=False)

    def forward(self, places: Tensor) -> Distances:
        return Distances(places, self.scales.clamp(min=0) * self.slopes)


class BucketBias(nn.Module):
    """WavLM's table: a score for each head and offset. Far offsets share theirs, in logarithmic steps."""

    buckets: Tensor

    def __init__(self, heads: int, buckets: int, farthest: int) -> None:
        super().__init__()
        self.table = nn.Parameter(0.02 * torch.randn(buckets, heads))
        offsets = torch.arange(-farthest, farthest + 1, device="cpu")
        side = buckets // 2
        exact = buckets // 4
        share = (offsets.abs().clamp(min=exact) / exact).log() / math.log(farthest / exact)
        far = (exact + share * (side - exact)).long().clamp(max=side - 1)
        bucket = torch.where(offsets.abs() < exact, offsets.abs(), far) + side * (offsets > 0)
        self.register_buffer("buckets", bucket, persistent=False)

    @one_graph()
    def forward(self, places: Tensor) -> Tensor:
        """(1, frames) -> (queries, keys, heads)"""
        farthest = len(self.buckets) // 2
        offsets = (places - places.T).clamp(-farthest, farthest) + farthest
        return self.table.T[:, self.buckets[offsets]].permute(1, 2, 0)


class Gate(nn.Module):
    """How much of that table each query takes, in one layer."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.linear = nn.Linear(width // heads, 2 * _GATE_TERMS)
        nn.init.normal_(self.linear.weight, std=0.02)
        nn.init.zeros_(self.linear.bias)
        self.scale = nn.Parameter(torch.ones(1, heads, 1, 1))

    def forward(self, x: Tensor, table: Tensor) -> Tensor:
        """`x` is the attention's input. Returns (batch, heads, queries, keys)."""
        terms = self.linear(x.unflatten(-1, (self.scale.size(1), -1))).transpose(1, 2)
        first, second = terms.unflatten(-1, (2, _GATE_TERMS)).sum(-1).sigmoid().chunk(2, dim=-1)
        return (2 + first * (self.scale * second - 1)).contiguous() * table.permute(2, 0, 1)


Bias = Distances | Tensor | None  # What all layers share.
