"""The Conformer (Gulati et al., 2020): attention and a convolution between two half feed-forward steps."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from earful.layers.convolution import convolve_time
from earful.layers.dropout import dropout
from earful.layers.graph import one_graph
from earful.layers.linear import small_linear
from earful.layers.padding import zero_padding
from earful.layers.precision import LayerNorm
from earful.models.conformer.attention import SelfAttention, position_table
from earful.models.conformer.config import ConformerConfig
from earful.models.layer_stack import LayerStack

_ACTIVATIONS = {"swish": nn.SiLU, "gelu": nn.GELU}
_BATCH_NORM_EPS = 1e-5


class FrozenBatchNorm(nn.Module):
    """Its statistics never move, so a row's output depends on no other row, rank or padding."""

    running_mean: Tensor
    running_var: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.bias = nn.Parameter(torch.zeros(width))
        self.register_buffer("running_mean", torch.zeros(width))
        self.register_buffer("running_var", torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.running_mean) * (
            self.weight * (self.running_var + _BATCH_NORM_EPS).rsqrt()
        ) + self.bias


class FeedForward(nn.Module):
    def __init__(self, config: ConformerConfig) -> None:
        super().__init__()
        self.dropout_p = config.activation_dropout
        self.norm = LayerNorm(config.encoder_embed_dim)
        self.expand = small_linear(config.encoder_embed_dim, config.encoder_ffn_embed_dim)
        self.activation = _ACTIVATIONS[config.conformer_activation]()
        self.contract = small_linear(config.encoder_ffn_embed_dim, config.encoder_embed_dim)

    def forward(self, x: Tensor) -> Tensor:
        expanded = self.activation(self.expand(self.norm(x)))
        return self.contract(dropout(expanded, self.dropout_p, self.training))


class ConvolutionModule(nn.Module):
    def __init__(self, config: ConformerConfig) -> None:
        super().__init__()
        width = config.encoder_embed_dim
        kernel = config.depthwise_kernel
        self.context = (kernel - 1, 0) if config.depthwise_causal else (kernel // 2, kernel // 2)
        self.norm = LayerNorm(width)
        self.expand = small_linear(width, 2 * width, bias=False)
        self.depthwise = nn.Conv1d(width, width, kernel, groups=width, bias=False)
        self.depthwise_norm = LayerNorm(width) if config.depthwise_norm == "layer" else FrozenBatchNorm(width)
        self.activation = _ACTIVATIONS[config.conformer_activation]()
        self.out = small_linear(width, width, bias=False)

    def forward(self, x: Tensor, padding: Tensor | None) -> Tensor:
        x = zero_padding(F.glu(self.expand(self.norm(x))), padding)
        x = convolve_time(F.pad(x, (0, 0, *self.context)), self.depthwise.weight, None, groups=x.size(2))
        return self.out(self.activation(self.depthwise_norm(x)))


class ConformerLayer(nn.Module):
    def __init__(self, config: ConformerConfig) -> None:
        super().__init__()
        self.dropout_p = config.dropout
        self.first_feed_forward = FeedForward(config)
        self.attention_norm = LayerNorm(config.encoder_embed_dim)
        self.attention = SelfAttention(config)
        self.convolution = ConvolutionModule(config)
        self.second_feed_forward = FeedForward(config)
        self.norm = LayerNorm(config.encoder_embed_dim)

    @one_graph(draws=True)
    def forward(
        self, x: Tensor, padding: Tensor | None, positions: Tensor | None, tapped: bool
    ) -> tuple[Tensor, Tensor | None]:
        """The output and, if `tapped`, that of the second feed-forward module, before the residual."""
        x = x.add(self._dropout(self.first_feed_forward(x)), alpha=0.5)
        x = x + self._dropout(self.attention(self.attention_norm(x), padding, positions))
        x = x + self._dropout(self.convolution(x, padding))
        branch = self.second_feed_forward(x)
        return self.norm(x.add(self._dropout(branch), alpha=0.5)), branch if tapped else None

    def _dropout(self, x: Tensor) -> Tensor:
        return dropout(x, self.dropout_p, self.training)


class Conformer(LayerStack):
    config: ConformerConfig

    def __init__(self, config: ConformerConfig) -> None:
        super().__init__(config)
        self.layers = nn.ModuleList(ConformerLayer(config) for _ in range(config.encoder_layers))
        self.norm = LayerNorm(config.encoder_embed_dim) if config.final_norm else nn.Identity()

    def first_input(self, x: Tensor, padding: Tensor | None, frames: Tensor | None) -> Tensor:
        assert frames is None, "its convolutions need every frame"
        return x

    def positions(self, places: Tensor) -> Tensor | None:
        return position_table(self.config, places)

    def finish(self, outputs: list[Tensor]) -> Tensor:
        return self.norm(outputs[-1])
