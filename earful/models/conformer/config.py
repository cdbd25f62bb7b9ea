"""The Conformer's settings. The defaults are for training from scratch, and the others serve imports."""

from dataclasses import dataclass

from earful.errors import UserError
from earful.models.chunks import DynamicChunkConfig
from earful.models.layer_stack import LayerStackConfig
from earful.settings import setting

_RELATIVE_KEY = (
    "--attention-positions relative-key",
    lambda settings: settings.attention_positions == "relative-key",
)


@dataclass(frozen=True)
class ConformerConfig(DynamicChunkConfig, LayerStackConfig):
    """Conformer"""

    attention_positions: str = setting(
        "rotary",
        "rotary-input: before the projections, as in transformers; relative-key: w2v-BERT 2.0's",
        choices=("rotary", "rotary-input", "relative-key", "transformer-xl"),
        architecture=True,
    )
    max_left_offset: int = setting(
        64, "frames into the past with keys of their own", at_least=0, architecture=True, needs=_RELATIVE_KEY
    )
    max_right_offset: int = setting(
        8, "the same into the future", at_least=0, architecture=True, needs=_RELATIVE_KEY
    )
    depthwise_kernel: int = setting(31, "kernel of the depthwise convolution", at_least=1, architecture=True)
    depthwise_causal: bool = setting(False, "that convolution reads no later frame", architecture=True)
    depthwise_norm: str = setting(
        "layer",
        "the norm after it; a batch norm keeps the statistics that it was imported with",
        choices=("layer", "batch"),
        architecture=True,
    )
    conformer_activation: str = setting(
        "swish", "in the feed-forward and convolution modules", choices=("swish", "gelu"), architecture=True
    )
    final_norm: bool = setting(False, "one more LayerNorm after the last layer", architecture=True)

    @property
    def head_dim(self) -> int:
        return self.encoder_embed_dim // self.encoder_attention_heads

    def check(self) -> None:
        super().check()
        if self.depthwise_kernel % 2 == 0:
            raise UserError(f"--depthwise-kernel must be odd, not {self.depthwise_kernel}.")
        if self.head_dim % 2 and self.attention_positions != "relative-key":
            raise UserError(
                f"--attention-positions {self.attention_positions} needs heads of an even width, and "
                f"--encoder-embed-dim ÷ --encoder-attention-heads is {self.head_dim}."
            )
        if self.causal and not self.depthwise_causal:
            raise UserError("--causal 1 needs --depthwise-causal 1, since the others read later frames.")
        if self.causal and self.attention_positions not in ("rotary", "relative-key"):
            raise UserError("--causal 1 needs --attention-positions rotary or relative-key.")
