"""A layer's attention weights, which are computed once, and the two kinds of module that use them."""

import math

import torch
from torch import Tensor, nn

from earful.layers.gradients import penalise_beyond
from earful.models.zipformer.config import StackSizes
from earful.models.zipformer.regularisers import Balancer, Whiten
from earful.models.zipformer.scaling import scaled_linear
from earful.models.zipformer.schedules import PassState, Schedules

_SCORE_LIMIT, _SCORE_PENALTY, _SCORE_PENALTY_CHANCE = 25.0, 1e-4, 0.1


def position_table(frames: int, size: int, device: torch.device) -> Tensor:
    """The codes of the offsets 1 − frames ... frames, (2 · frames, size). The last eases a reshape."""
    offsets = torch.arange(1 - frames, frames + 1, dtype=torch.float32, device=device)
    compressed = math.sqrt(size) * offsets.sign() * (offsets.abs() / math.sqrt(size)).log1p()
    angles = (2 * math.pi / size * compressed).atan()[:, None] * torch.arange(1, size // 2 + 1, device=device)
    table = torch.stack([angles.cos(), angles.sin()], dim=-1).flatten(1)
    table[:, -1].fill_(1)
    return table


def _by_key(scores: Tensor) -> Tensor:
    """(..., queries, offsets) -> (..., queries, keys). Reading rows one entry short shifts each by one."""
    frames = scores.size(-2)
    sheared = scores.flatten(-2).narrow(-1, frames - 1, frames * (2 * frames - 1))
    return sheared.unflatten(-1, (frames, -1))[..., :frames]


class AttentionWeights(nn.Module):
    def __init__(self, sizes: StackSizes, pos_dim: int, schedules: Schedules) -> None:
        super().__init__()
        self.heads = heads = sizes.num_heads
        self.parts = [heads * sizes.query_head_dim] * 2 + [heads * sizes.pos_head_dim]
        # The initial scale stands in for the usual division of the scores by √size.
        self.in_proj = scaled_linear(sizes.encoder_dim, sum(self.parts), sizes.query_head_dim**-0.25)
        self.linear_pos = scaled_linear(pos_dim, self.parts[2], 0.05, bias=False)
        self.balance_keys = Balancer(schedules, (0.4, 0.6), (0, 100), probability=0.025)
        self.whiten_keys = Whiten(schedules, {0: 3, 20_000: 6}, groups=heads, strength=0.025)
        self.omit_positions = schedules.chance({0: 0.5, 4000: 0})
        self.penalise_scores = schedules.chance(_SCORE_PENALTY_CHANCE, costly=True)

    def forward(self, x: Tensor, positions: Tensor, padding: Tensor | None, state: PassState) -> Tensor:
        """Return (batch, heads, queries, keys)."""
        parts = list(self.in_proj(x).split(self.parts, dim=-1))
        parts[1] = self.whiten_keys(self.balance_keys(parts[1], state), state)
        query, key, position_query = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
        scores = query @ key.mT
        omitted = state.acts(self.omit_positions)
        if omitted is not True:
            position_key = self.linear_pos(positions).unflatten(-1, (self.heads, -1)).permute(1, 2, 0)
            position_key = position_key if omitted is False else position_key.masked_fill(omitted, 0)
            scores = scores + _by_key(position_query @ position_key)
        acts = state.acts(self.penalise_scores)
        if acts is not False:
            scores = penalise_beyond(scores, _SCORE_LIMIT, _SCORE_PENALTY * state.loss_weight * acts)
        if padding is not None:
            scores = scores.masked_fill(padding[:, None, None, :], torch.finfo(scores.dtype).min)
        return scores.softmax(-1, dtype=scores.dtype)  # Naming the type keeps autocast from storing float32.


class SelfAttention(nn.Module):
    def __init__(self, sizes: StackSizes, schedules: Schedules) -> None:
        super().__init__()
        values = sizes.num_heads * sizes.value_head_dim
        self.in_proj = nn.Linear(sizes.encoder_dim, values)
        self.out_proj = scaled_linear(values, sizes.encoder_dim, 0.05)
        self.whiten = Whiten(schedules, {0: 7.5, 20_000: 22.5})

    def forward(self, x: Tensor, weights: Tensor, state: PassState) -> Tensor:
        values = self.in_proj(x).unflatten(-1, (weights.size(1), -1)).transpose(1, 2)
        return self.whiten(self.out_proj((weights @ values).transpose(1, 2).flatten(2)), state)


class NonlinearAttention(nn.Module):
    """Gated values, mixed by the first head alone."""

    def __init__(self, width: int, schedules: Schedules) -> None:
        super().__init__()
        hidden = 3 * width // 4
        self.in_proj = nn.Linear(width, 3 * hidden)
        self.out_proj = scaled_linear(hidden, width, 0.05)
        self.balance_gate = Balancer(schedules, ({0: 0.25, 20_000: 0.05}, {0: 0.75, 20_000: 0.95}), (0.5, 5))
        self.whiten_values = Whiten(schedules, {0: 5, 20_000: 10})
        self.whiten = Whiten(schedules, {0: 5, 20_000: 15})

    def forward(self, x: Tensor, weights: Tensor, state: PassState) -> Tensor:
        gate, values, multiplier = self.in_proj(x).chunk(3, dim=-1)
        gated = self.balance_gate(gate, state).tanh() * self.whiten_values(values, state)
        return self.whiten(self.out_proj((weights[:, 0] @ gated) * multiplier), state)
