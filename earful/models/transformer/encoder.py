"""The Transformer encoder of wav2vec 2.0, HuBERT and their successors."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor, nn

from earful.errors import UserError
from earful.layers.attention import attend
from earful.layers.dropout import dropout
from earful.layers.graph import one_graph
from earful.layers.linear import small_linear
from earful.layers.padding import gather_frames
from earful.layers.precision import LayerNorm
from earful.models.layer_stack import LayerStack, LayerStackConfig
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
from earful.settings import setting

_GATED = ("--position-bias gated", lambda settings: settings.position_bias == "gated")


@dataclass(frozen=True)
class TransformerConfig(LayerStackConfig):
    """Transformer"""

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
    adapter_dim: int = setting(
        0, "width of the adapter at the end of each layer, as in MMS; 0: none", at_least=0, architecture=True
    )

    def check(self) -> None:
        super().check()
        self.check_divides_width("conv_pos_groups")
        if self.bias_distance <= self.bias_buckets // 4:
            raise UserError("--bias-distance must be above a quarter of --bias-buckets.")


class LayerAdapter(nn.Module):
    """MMS's (Pratap et al., 2023). A new one adds nothing until it is trained."""

    def __init__(self, width: int, adapter_dim: int) -> None:
        super().__init__()
        self.norm = LayerNorm(width)
        self.down = small_linear(width, adapter_dim)
        self.up = small_linear(adapter_dim, width)
        nn.init.zeros_(self.up.weight)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.up(F.relu(self.down(self.norm(x))))


class TransformerLayer(nn.Module):
    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.config = config
        width = config.encoder_embed_dim
        self.qkv = small_linear(width, 3 * width)
        self.attention_out = small_linear(width, width)
        self.attention_norm = LayerNorm(width)
        self.expand = small_linear(width, config.encoder_ffn_embed_dim)
        self.contract = small_linear(config.encoder_ffn_embed_dim, width)
        self.feed_forward_norm = LayerNorm(width)
        self.gate = Gate(width, config.encoder_attention_heads) if config.position_bias == "gated" else None
        self.adapter = LayerAdapter(width, config.adapter_dim) if config.adapter_dim else nn.Identity()

    @one_graph(draws=True)
    def forward(
        self, x: Tensor, padding: Tensor | None, bias: Bias, tapped: bool
    ) -> tuple[Tensor, Tensor | None]:
        """The output and, if `tapped`, that of the feed-forward block, before the residual."""
        pre_norm = self.config.layer_norm_first
        if pre_norm:
            x = x + self._attention(self.attention_norm(x), padding, bias)
        else:
            x = self.attention_norm(x + self._attention(x, padding, bias))
        branch = self._feed_forward(self.feed_forward_norm(x) if pre_norm else x)
        x = x + dropout(branch, self.config.dropout, self.training)
        return self.adapter(x if pre_norm else self.feed_forward_norm(x)), branch if tapped else None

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


class Transformer(LayerStack):
    config: TransformerConfig

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__(config)
        width = config.encoder_embed_dim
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

    def first_input(self, x: Tensor, padding: Tensor | None, frames: Tensor | None) -> Tensor:
        x = self.position(x, padding)
        if frames is not None:
            x = gather_frames(x, frames)
        return x if self.config.layer_norm_first else self.norm(x)

    def positions(self, places: Tensor) -> Bias:
        return self.bias(places) if self.bias else None

    def finish(self, outputs: list[Tensor]) -> Tensor:
        return self.norm(outputs[-1]) if self.config.layer_norm_first else outputs[-1]

    def at_frames(self, x: Tensor, frames: Tensor, context: ForwardContext) -> Tensor:
        """The output when the layers see only `frames`, (batch, count). The convolutions see all."""
        return self.finish([output for output, _ in self._run(x, None, context, frames)])
