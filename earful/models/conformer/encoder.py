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
from earful.models.chunks import Cache, Chunks, LayerCaches
from earful.models.conformer.attention import Positions, SelfAttention, position_table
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

    def forward(self, x: Tensor, padding: Tensor | None, cache: Cache | None) -> Tensor:
        x = zero_padding(F.glu(self.expand(self.norm(x))), padding)
        x = cache.extend(x) if cache else F.pad(x, (0, 0, *self.context))
        x = convolve_time(x, self.depthwise.weight, None, groups=x.size(2))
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
        self,
        x: Tensor,
        padding: Tensor | None,
        positions: Positions,
        tapped: bool,
        caches: LayerCaches | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """The output and, if `tapped`, that of the second feed-forward module, before the residual."""
        attention_cache, convolution_cache = caches or (None, None)
        x = x.add(self._dropout(self.first_feed_forward(x)), alpha=0.5)
        x = x + self._dropout(self.attention(self.attention_norm(x), padding, positions, attention_cache))
        x = x + self._dropout(self.convolution(x, padding, convolution_cache))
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

    def positions(self, places: Tensor) -> Positions:
        """A causal model trains on chunks. In evaluation it sees the whole clip, unless it is streamed."""
        table = position_table(self.config, places)
        if self.config.causal and self.training:
            return Positions(table, self.config.draw_chunks().visible(places, self.stride))
        return Positions(table)

    def empty_caches(self, chunks: Chunks) -> list[LayerCaches]:
        width = self.config.encoder_embed_dim
        shapes = (1, chunks.left // self.stride, 2 * width), (1, self.config.depthwise_kernel - 1, width)
        like = next(self.parameters())
        return [LayerCaches(*(Cache(like.new_zeros(shape)) for shape in shapes)) for _ in self.layers]

    def continue_stream(
        self, x: Tensor, chunks: Chunks, caches: list[LayerCaches], frames_before: Tensor | int
    ) -> Tensor:
        """The output for the next chunks of a stream. The caches move on."""
        cached = chunks.left // self.stride
        places = torch.arange(cached + x.size(1), device=x.device)[None]
        visible = chunks.visible(places[:, : x.size(1)], self.stride)
        visible = visible.clamp(min=-frames_before) + cached  # What lies before the stream is hidden.
        positions = Positions(position_table(self.config, places), visible)
        for layer, layer_caches in zip(self.layers, caches, strict=True):
            x, _ = layer(x, None, positions, False, layer_caches)
        return self.finish([x])

    def finish(self, outputs: list[Tensor]) -> Tensor:
        return self.norm(outputs[-1])
