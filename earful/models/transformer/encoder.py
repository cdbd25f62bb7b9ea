"""The Transformer encoder of wav2vec 2.0 and HuBERT."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from earful.config import Settings, flag, probability, setting
from earful.errors import UserError
from earful.layers.convolution import convolve_groups
from earful.layers.dropout import chance, dropout
from earful.layers.graph import one_graph
from earful.layers.padding import padding_mask, zero_padding
from earful.layers.precision import LayerNorm
from earful.models.backbone import Encoder
from earful.models.transformer.attention import attend
from earful.models.transformer.linear import Linear
from earful.progress import Occasion


@dataclass(frozen=True)
class TransformerConfig(Settings):
    """Transformer"""

    encoder_layers: int = setting(12, "number of layers", at_least=1, architecture=True)
    encoder_embed_dim: int = setting(768, "width", at_least=1, architecture=True)
    encoder_ffn_embed_dim: int = setting(3072, "feed-forward width", at_least=1, architecture=True)
    encoder_attention_heads: int = setting(12, "attention heads", at_least=1, architecture=True)
    layer_norm_first: bool = setting(False, "pre-norm layers in place of post-norm", architecture=True)
    conv_pos: int = setting(128, "kernel of the position convolution", at_least=1, architecture=True)
    conv_pos_groups: int = setting(16, "groups of the position convolution", at_least=1, architecture=True)
    dropout: float = probability(0.1, "dropout on each residual branch")
    attention_dropout: float = probability(0.1, "dropout on attention weights")
    activation_dropout: float = probability(0.0, "dropout inside the feed-forward block")
    encoder_layerdrop: float = probability(0.05, "chance that a micro-batch skips a layer")
    checkpoint_activations: bool = setting(False, "save memory by recomputing layers in the backward pass")

    def check(self) -> None:
        for name in ("encoder_attention_heads", "conv_pos_groups"):
            if self.encoder_embed_dim % getattr(self, name):
                raise UserError(
                    f"--encoder-embed-dim {self.encoder_embed_dim} must be a multiple of "
                    f"{flag(name)} {getattr(self, name)}."
                )


def _linear(inputs: int, outputs: int) -> nn.Linear:
    linear = Linear(inputs, outputs)
    nn.init.normal_(linear.weight, std=0.02)
    nn.init.zeros_(linear.bias)
    return linear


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
    def forward(self, x: Tensor) -> Tensor:
        weight = self.direction * (self.magnitude * self.direction.square().sum((0, 1), keepdim=True).rsqrt())
        position = convolve_groups(x, weight, self.bias, padding=weight.size(2) // 2, groups=self.groups)
        return x + F.gelu(position[:, : x.size(1)])  # An even kernel gives one frame too many.


class TransformerLayer(nn.Module):
    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.config = config
        width = config.encoder_embed_dim
        self.qkv = _linear(width, 3 * width)
        self.attention_out = _linear(width, width)
        self.attention_norm = LayerNorm(width)
        self.expand = _linear(width, config.encoder_ffn_embed_dim)
        self.contract = _linear(config.encoder_ffn_embed_dim, width)
        self.feed_forward_norm = LayerNorm(width)

    @one_graph(draws=True)
    def forward(self, x: Tensor, padding: Tensor | None) -> Tensor:
        if self.config.layer_norm_first:
            x = x + self._attention(self.attention_norm(x), padding)
            return x + self._feed_forward(self.feed_forward_norm(x))
        x = self.attention_norm(x + self._attention(x, padding))
        return self.feed_forward_norm(x + self._feed_forward(x))

    def _attention(self, x: Tensor, padding: Tensor | None) -> Tensor:
        projected = self.qkv(x).unflatten(-1, (3, self.config.encoder_attention_heads, -1))
        query, key, value = (part.transpose(1, 2) for part in projected.unbind(2))
        mixed = attend(query, key, value, padding, self.config.attention_dropout if self.training else 0)
        return dropout(
            self.attention_out(mixed.transpose(1, 2).flatten(2)), self.config.dropout, self.training
        )

    def _feed_forward(self, x: Tensor) -> Tensor:
        hidden = dropout(F.gelu(self.expand(x)), self.config.activation_dropout, self.training)
        return dropout(self.contract(hidden), self.config.dropout, self.training)


class Transformer(Encoder):
    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.config = config
        self.input_dim = self.output_dim = config.encoder_embed_dim
        self.layer_dims = (config.encoder_embed_dim,) * config.encoder_layers
        self.position = ConvPosition(config.encoder_embed_dim, config.conv_pos, config.conv_pos_groups)
        self.norm = LayerNorm(config.encoder_embed_dim)
        self.layers = nn.ModuleList(TransformerLayer(config) for _ in range(config.encoder_layers))

    def each_layer(self, x: Tensor, lengths: Tensor | None, occasion: Occasion) -> Iterator[Tensor]:
        config = self.config
        padding = padding_mask(lengths, x.size(1))
        x = self.position(zero_padding(x, padding))
        if not config.layer_norm_first:
            x = self.norm(x)
        x = dropout(x, config.dropout, self.training)
        drops = self.training and occasion.costliest is None
        for layer in self.layers:
            if not (drops and chance(config.encoder_layerdrop)):
                recomputed = config.checkpoint_activations and self.training
                x = checkpoint(layer, x, padding, use_reentrant=False) if recomputed else layer(x, padding)
            yield x

    def finish(self, outputs: list[Tensor]) -> Tensor:
        return self.norm(outputs[-1]) if self.config.layer_norm_first else outputs[-1]
