"""The Transformer encoder of wav2vec 2.0, HuBERT and their successors."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from earful.errors import UserError
from earful.layers.convolution import convolve_time
from earful.layers.dropout import chance, dropout
from earful.layers.graph import one_graph
from earful.layers.padding import gather_frames, padding_mask
from earful.layers.precision import LayerNorm
from earful.models.backbone import Encoder
from earful.models.transformer.position import (
    Alibi,
    Bias,
    BucketBias,
    ConvPosition,
    Distances,
    Gate,
    StackedPosition,
)
from earful.progress import ForwardContext
from earful.settings import Settings, flag, probability, setting

_WORTH_REORDERING = 2**18 if torch.backends.mkldnn.is_available() else math.inf  # Weights
_GATED = ("--position-bias gated", lambda settings: settings.position_bias == "gated")


def attend(
    query: Tensor, key: Tensor, value: Tensor, padding: Tensor | None, bias: Tensor | None, dropout_p: float
) -> Tensor:
    """Scaled dot-product attention, with the best kernel for the device.

    All are (batch, heads, frames, size). `padding` is (batch, frames), and true where padded.
    `bias` is added to the scores, which are (batch, heads, frames, frames).
    """
    key_padding = None if padding is None else padding[:, None, None, :]
    bias = None if bias is None else bias.to(query.dtype)
    lowest = torch.finfo(query.dtype).min
    # The CPU's fused kernel has no dropout and no gradient for a bias, and torch's fallback is in float32.
    if query.device.type != "cpu" or not (dropout_p or (bias is not None and bias.requires_grad)):
        if bias is None:
            mask = None if key_padding is None else ~key_padding
        else:
            mask = bias if key_padding is None else torch.where(key_padding, lowest, bias)
        return F.scaled_dot_product_attention(query, key, value, attn_mask=mask, dropout_p=dropout_p)
    scores = (query * query.size(-1) ** -0.5) @ key.transpose(-1, -2)
    if bias is not None:
        scores = scores + bias
    if key_padding is not None:
        scores = scores.masked_fill(key_padding, lowest)
    return dropout(scores.softmax(-1), dropout_p, training=True) @ value


class Linear(nn.Linear):
    """For (batch, time, channels), with the best kernel for the device."""

    def forward(self, x: Tensor) -> Tensor:
        plain_fp32 = x.is_cpu and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
        if plain_fp32 and self.weight.numel() >= _WORTH_REORDERING and not torch.compiler.is_compiling():
            # torch gives convolutions to oneDNN and products to MKL, which has half its speed on AMD's CPUs.
            return convolve_time(x, self.weight[..., None], self.bias)
        return super().forward(x)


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
    conv_pos_stack: int = setting(
        0,
        "position convolutions in a row, as in data2vec; 0: one with weight norm",
        at_least=0,
        architecture=True,
    )
    position_bias: str = setting(
        "none",
        "added to the attention's scores; gated: WavLM's; alibi: data2vec 2.0's",
        choices=("none", "gated", "alibi"),
        architecture=True,
    )
    bias_buckets: int = setting(
        320, "offsets that the gated bias tells apart", at_least=4, architecture=True, needs=_GATED
    )
    bias_distance: int = setting(
        800, "frames beyond which it tells none apart", at_least=2, architecture=True, needs=_GATED
    )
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
        if self.bias_distance <= self.bias_buckets // 4:
            raise UserError("--bias-distance must be above a quarter of --bias-buckets.")


def _linear(inputs: int, outputs: int) -> nn.Linear:
    linear = Linear(inputs, outputs)
    nn.init.normal_(linear.weight, std=0.02)
    nn.init.zeros_(linear.bias)
    return linear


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
        self.gate = Gate(width, config.encoder_attention_heads) if config.position_bias == "gated" else None

    @one_graph(draws=True)
    def forward(
        self, x: Tensor, padding: Tensor | None, bias: Bias, tapped: bool
    ) -> tuple[Tensor, Tensor | None]:
        """The output and, if `tapped`, that of the feed-forward block."""
        pre_norm = self.config.layer_norm_first
        if pre_norm:
            x = x + self._attention(self.attention_norm(x), padding, bias)
        else:
            x = self.attention_norm(x + self._attention(x, padding, bias))
        branch = self._feed_forward(self.feed_forward_norm(x) if pre_norm else x)
        x = x + dropout(branch, self.config.dropout, self.training)
        return x if pre_norm else self.feed_forward_norm(x), branch if tapped else None

    def _attention(self, x: Tensor, padding: Tensor | None, bias: Bias) -> Tensor:
        config = self.config
        projected = self.qkv(x).unflatten(-1, (3, config.encoder_attention_heads, -1))
        query, key, value = (part.transpose(1, 2) for part in projected.unbind(2))
        attention_bias = None
        if self.gate:
            attention_bias = self.gate(x, bias)
        elif isinstance(bias, Distances):
            attention_bias = bias.scores()
        mixed = attend(
            query, key, value, padding, attention_bias, config.attention_dropout if self.training else 0
        )
        return dropout(self.attention_out(mixed.transpose(1, 2).flatten(2)), config.dropout, self.training)

    def _feed_forward(self, x: Tensor) -> Tensor:
        return self.contract(dropout(F.gelu(self.expand(x)), self.config.activation_dropout, self.training))


class Transformer(Encoder):
    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.config = config
        self.input_dim = self.output_dim = width = config.encoder_embed_dim
        self.layer_dims = (width,) * config.encoder_layers
        shape = width, config.conv_pos, config.conv_pos_groups
        self.position = (
            StackedPosition(*shape, config.conv_pos_stack) if config.conv_pos_stack else ConvPosition(*shape)
        )
        self.norm = LayerNorm(width)
        self.layers = nn.ModuleList(TransformerLayer(config) for _ in range(config.encoder_layers))
        self.bias: nn.Module | None = None
        if config.position_bias == "alibi":
            self.bias = Alibi(config.encoder_attention_heads)
        elif config.position_bias == "gated":
            self.bias = BucketBias(config.encoder_attention_heads, config.bias_buckets, config.bias_distance)

    def each_layer(self, x: Tensor, lengths: Tensor | None, context: ForwardContext) -> Iterator[Tensor]:
        return (output for output, _ in self._run(x, padding_mask(lengths, x.size(1)), context))

    def finish(self, outputs: list[Tensor]) -> Tensor:
        return self.norm(outputs[-1]) if self.config.layer_norm_first else outputs[-1]

    def tap(self, x: Tensor, context: ForwardContext, count: int) -> tuple[Tensor, list[Tensor]]:
        """A layer shows its feed-forward block's output, before the residual."""
        taps = []
        for output, branch in self._run(x, None, context, taps=count):  # noqa: B007
            if branch is not None:
                taps.append(branch)
        return self.finish([output]), taps

    def at_frames(self, x: Tensor, frames: Tensor, context: ForwardContext) -> Tensor:
        """The output when the layers see only `frames`, (batch, count). The convolutions see all."""
        return self.finish([output for output, _ in self._run(x, None, context, frames)])

    def _run(
        self,
        x: Tensor,
        padding: Tensor | None,
        context: ForwardContext,
        frames: Tensor | None = None,
        taps: int = 0,
    ) -> Iterator[tuple[Tensor, Tensor | None]]:
        config = self.config
        bias = None
        x = self.position(x, padding)
        if frames is not None:
            x = gather_frames(x, frames)
        if self.bias:
            bias = self.bias(torch.arange(x.size(1), device=x.device)[None] if frames is None else frames)
        if not config.layer_norm_first:
            x = self.norm(x)
        x = dropout(x, config.dropout, self.training)
        drops = self.training and context.costliest is None
        recomputed = config.checkpoint_activations and self.training
        for number, layer in enumerate(self.layers):
            tapped = number >= len(self.layers) - taps
            branch = None
            if tapped or not (drops and chance(config.encoder_layerdrop)):
                inputs = x, padding, bias, tapped
                x, branch = checkpoint(layer, *inputs, use_reentrant=False) if recomputed else layer(*inputs)
            yield x, branch
