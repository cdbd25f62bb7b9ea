"""The Conformer's self-attention, with each of its kinds of positions."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from earful.layers.attention import attend
from earful.layers.linear import small_linear
from earful.models.chunks import Cache, hidden_keys
from earful.models.conformer.config import ConformerConfig

_BASE = 10_000  # Of the sinusoids' wavelengths.


class Positions(NamedTuple):
    table: Tensor | None  # For the keys.
    visible: Tensor | None = None  # Each query's range of keys, as `Chunks.visible` gives it. `None`: all.


def position_table(config: ConformerConfig, places: Tensor) -> Tensor | None:
    """What all layers share, for `places` of (1, frames)."""
    if config.attention_positions == "relative-key":
        return None
    if config.attention_positions == "transformer-xl":
        frames = places.size(1)
        distances = torch.arange(frames - 1, -frames, -1, device=places.device)[None]  # Query − key
        return _sinusoids(distances, config.encoder_embed_dim).mT.flatten(2)  # Interleaved
    return _sinusoids(places, config.head_dim)


def frequencies(width: int, device: torch.device) -> Tensor:
    """In radians per frame, for each pair of channels."""
    return _BASE ** -(torch.arange(0, width, 2, device=device) / width)


def _sinusoids(places: Tensor, width: int) -> Tensor:
    """(1, count) -> (1, count, sine or cosine, width / 2)"""
    angles = places[..., None] * frequencies(width, places.device)
    return torch.stack([angles.sin(), angles.cos()], dim=2)


def _rotate(x: Tensor, sinusoids: Tensor) -> Tensor:
    """Rotary positions (Su et al., 2021), on the two halves of each head of (batch, frames, width)."""
    sin, cos = sinusoids[:, :, None].unbind(3)
    first, second = x.unflatten(-1, (-1, 2, sin.size(-1))).unbind(3)
    rotated = torch.stack([first * cos - second * sin, second * cos + first * sin], dim=3)
    return rotated.flatten(2).to(x.dtype)


def _by_key(scores: Tensor, keys: int, left: int, right: int) -> Tensor:
    """(batch, heads, queries, offsets from -left to right) -> (batch, heads, queries, keys)

    The queries are the last of the keys' frames.
    """
    queries = scores.size(2)
    offsets = torch.arange(keys, device=scores.device) - torch.arange(queries, device=scores.device)[:, None]
    offsets = (offsets - (keys - queries)).clamp(-left, right) + left
    return scores.gather(3, offsets.expand(*scores.shape[:2], -1, -1))


class SelfAttention(nn.Module):
    def __init__(self, config: ConformerConfig) -> None:
        super().__init__()
        self.config = config
        width = config.encoder_embed_dim
        self.query = small_linear(width, width)
        self.key = small_linear(width, width)
        self.value = small_linear(width, width)
        self.out = small_linear(width, width)
        if config.attention_positions == "relative-key":  # Shaw et al. (2018)
            offsets = config.max_left_offset + 1 + config.max_right_offset
            self.offset_keys = nn.Parameter(torch.zeros(offsets, config.head_dim))
        elif config.attention_positions == "transformer-xl":  # Dai et al. (2019)
            self.position = small_linear(width, width, bias=False)
            self.content_bias = nn.Parameter(torch.zeros(config.encoder_attention_heads, config.head_dim))
            self.position_bias = nn.Parameter(torch.zeros(config.encoder_attention_heads, config.head_dim))

    def forward(
        self, x: Tensor, padding: Tensor | None, positions: Positions, cache: Cache | None = None
    ) -> Tensor:
        config = self.config
        kind = config.attention_positions
        table: Any = positions.table
        placed = _rotate(x, table) if kind == "rotary-input" else x
        query = self.query(placed)
        key = self.key(placed)
        value = self.value(x)
        if cache:
            key, value = cache.extend(torch.cat([key, value], dim=2)).chunk(2, dim=2)
        keys = key.size(1)
        if kind == "rotary":
            query = _rotate(query, table[:, -x.size(1) :] if cache else table)
            key = _rotate(key, table)
        query, key, value = map(self._split_heads, (query, key, value))
        if positions.visible is not None:
            padding = hidden_keys(positions.visible, keys, padding)

        bias = None
        scale = config.head_dim**-0.5
        if kind == "relative-key":
            scores = query @ (scale * self.offset_keys.T)
            bias = _by_key(scores, keys, config.max_left_offset, config.max_right_offset)
        elif kind == "transformer-xl":
            offset_keys = self._split_heads(self.position(table.to(x.dtype)))
            scores = (query + self.position_bias[:, None]) @ (scale * offset_keys.mT)
            bias = _by_key(scores, keys, keys - 1, keys - 1)
            query = (query + self.content_bias[:, None]).to(key.dtype)
        mixed = attend(query, key, value, padding, bias, config.attention_dropout if self.training else 0)
        return self.out(mixed.transpose(1, 2).flatten(2))

    def _split_heads(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (self.config.encoder_attention_heads, -1)).transpose(1, 2)
