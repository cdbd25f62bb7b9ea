"""The waveform convolutions of wav2vec 2.0, channels-last from end to end."""

import ast
import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from earful.batch import FRAME_HOP
from earful.errors import UserError
from earful.layers.convolution import aligned, convolve_time
from earful.layers.gradients import penalise_beyond, scale_grad
from earful.layers.graph import Number, one_graph
from earful.layers.padding import centre_over_time
from earful.layers.precision import LayerNorm
from earful.models.backbone import Frames, Frontend
from earful.progress import ForwardContext
from earful.settings import Settings, setting

ConvLayout = tuple[tuple[int, int, int], ...]
_MAX_LAYERS = 64
_FP16_LIMIT = 1000  # Healthy outputs stay below 100, and fp16 ends at 65,504.
_TAP_TILE = 16
_TRAINED = ("--feature-grad-mult above 0", lambda settings: settings.feature_grad_mult)


def standard_layout(channels: int) -> ConvLayout:
    """The kernels and strides of wav2vec 2.0."""
    return ((channels, 10, 5), *[(channels, 3, 2)] * 4, *[(channels, 2, 2)] * 2)


def count_frames(layout: ConvLayout, samples: Any) -> Any:
    """Takes an int or a tensor. Too few samples give a count below 1."""
    for _, kernel, stride in layout:
        samples = (samples - kernel) // stride + 1
    return samples


def parse_layout(text: str) -> ConvLayout:
    """Read fairseq's notation, such as `[(512,10,5)] + [(512,3,2)] * 4`, without evaluating it."""
    try:
        layers = _expand(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, ValueError, TypeError, RecursionError):
        layers = []
    if not layers or not all(
        isinstance(layer, tuple) and len(layer) == 3 and all(type(n) is int and n > 0 for n in layer)
        for layer in layers
    ):
        raise ValueError(
            "expected (channels, kernel, stride) triples, as in '[(512,10,5)] + [(512,3,2)] * 4'"
        )
    return tuple(layers)


def _expand(node: ast.expr) -> list[Any]:
    match node:
        case ast.BinOp(left, ast.Add(), right):
            return _expand(left) + _expand(right)
        case ast.BinOp(left, ast.Mult(), ast.Constant(int(times))):
            layers = _expand(left)
            if len(layers) * times > _MAX_LAYERS:
                raise ValueError("too many layers")
            return layers * times
    return list(ast.literal_eval(node))


@dataclass(frozen=True)
class ConvFrontendConfig(Settings):
    """Waveform convolutions"""

    conv_feature_layers: ConvLayout = setting(
        standard_layout(512),
        "(channels, kernel, stride) of each layer",
        parse=parse_layout,
        architecture=True,
    )
    extractor_mode: str = setting(
        "default",
        "default: a GroupNorm after the first convolution; layer_norm: a LayerNorm after each",
        choices=("default", "layer_norm"),
        architecture=True,
    )
    conv_bias: bool = setting(False, "give the convolutions a bias", architecture=True)
    conv_grad_scale: float = setting(
        0.5,
        "factor on the first convolution's gradient, which overflows fp16 first; 1 is off",
        above=0,
        at_most=1,
        needs=_TRAINED,
    )
    conv_abs_limit: float | None = setting(
        None,
        f"penalise convolution outputs beyond this size; 0 is off; none: {_FP16_LIMIT} in fp16, otherwise "
        "off",
        at_least=0,
        needs=_TRAINED,
    )

    def check(self) -> None:
        hop = math.prod(stride for _, _, stride in self.conv_feature_layers)
        if hop != FRAME_HOP:
            raise UserError(
                f"The strides in --conv-feature-layers multiply to {hop}. Make that {FRAME_HOP}, for 50 Hz "
                "frames."
            )


@dataclass(frozen=True)
class OverflowGuard:
    """Changes the gradient of a convolution's output, and never its value."""

    grad_scale: float
    abs_limit: float | None

    def __call__(self, x: Tensor, loss_weight: Number) -> Tensor:
        x = scale_grad(x, self.grad_scale)
        limit = _FP16_LIMIT if self.abs_limit is None and x.dtype == torch.float16 else self.abs_limit
        return penalise_beyond(x, limit, loss_weight / limit) if limit else x


class ConvBlock(nn.Module):
    """Convolution, an optional LayerNorm, GELU."""

    def __init__(self, conv: nn.Conv1d, layer_norm: bool, guard: OverflowGuard) -> None:
        super().__init__()
        self.conv = conv
        self.norm = LayerNorm(conv.out_channels) if layer_norm else nn.Identity()
        self.guard = guard

    def forward(self, x: Tensor, lengths: Tensor | None, loss_weight: Number) -> Tensor:
        x = self.guard(self._convolve(x), loss_weight)
        return F.gelu(self.norm(x).to(x.dtype))

    def _convolve(self, x: Tensor) -> Tensor:
        conv = self.conv
        (kernel,), (stride,) = conv.kernel_size, conv.stride
        spare = aligned(kernel, _TAP_TILE, x.device) - kernel
        if conv.in_channels > 1 or not spare:
            return convolve_time(x, conv.weight, conv.bias, stride)
        patches, taps = (
            F.pad(part, (0, spare)) for part in (x[..., 0].unfold(1, kernel, stride), conv.weight[:, 0])
        )
        return F.linear(patches, taps, conv.bias)


class GroupNormBlock(nn.Module):
    """Equals `F.gelu(self.norm(self.conv(x)))`, where the norm has one group per channel.

    A channel's variance over time is w Σ wᵀ, where Σ is the covariance of the waveform's patches. So
    the norm is folded into per-utterance weights, and the model's largest activation is written once.
    """

    def __init__(self, conv: nn.Conv1d, guard: OverflowGuard) -> None:
        super().__init__()
        self.conv = conv
        self.norm = nn.GroupNorm(conv.out_channels, conv.out_channels)
        self.guard = guard
        if conv.bias is not None:
            conv.bias.requires_grad_(False)  # The norm cancels it.

    def forward(self, x: Tensor, lengths: Tensor | None, loss_weight: Number) -> Tensor:
        (kernel,), (stride,) = self.conv.kernel_size, self.conv.stride
        frames = None if lengths is None else (lengths - kernel) // stride + 1
        # float64, as neighbouring samples are so alike that w Σ wᵀ cancels badly for a high-pass w.
        patches, count = centre_over_time(x[..., 0].double().unfold(1, kernel, stride), frames)
        covariance = patches.transpose(1, 2) @ patches / count  # (batch, kernel, kernel)
        weight = self.conv.weight[:, 0].T.double()  # (kernel, channels)
        variance = (covariance @ weight * weight).sum(1, keepdim=True)  # (batch, 1, channels)

        # Folding puts the norm's parameters upstream of `scale_grad`, so undo it for them.
        gain = scale_grad(self.norm.weight, 1 / self.guard.grad_scale)
        shift = scale_grad(self.norm.bias, 1 / self.guard.grad_scale)
        folded = (weight * gain * (variance + self.norm.eps).rsqrt()).to(x.dtype)

        # The shift rides along as one more tap, on a constant input. That constant is as small as
        # speech samples are, so this tap's gradient is not the first to overflow fp16.
        constant = 1 / 64
        added = aligned(kernel + 1, _TAP_TILE, x.device) - kernel  # Any further taps have a weight of 0.
        patches = F.pad(patches.to(x.dtype), (0, added), value=constant)
        last_taps = F.pad((shift / constant)[None], (0, 0, 0, added - 1))
        folded = torch.cat([folded, last_taps.expand(x.size(0), -1, -1)], dim=1)
        return F.gelu(self.guard(patches @ folded, loss_weight))


class ConvFrontend(Frontend):
    def __init__(self, config: ConvFrontendConfig, encoder_dim: int) -> None:
        super().__init__()
        self.count_frames = partial(count_frames, config.conv_feature_layers)
        self.blocks = nn.ModuleList()
        layer_norm = config.extractor_mode == "layer_norm"
        width = 1
        for channels, kernel, stride in config.conv_feature_layers:
            conv = nn.Conv1d(width, channels, kernel, stride, bias=config.conv_bias)
            nn.init.kaiming_normal_(conv.weight)
            first = not self.blocks
            guard = OverflowGuard(config.conv_grad_scale if first else 1, config.conv_abs_limit)
            if first and not layer_norm:
                self.blocks.append(GroupNormBlock(conv, guard))
            else:
                self.blocks.append(ConvBlock(conv, layer_norm, guard))
            width = channels
        self.output_dim = self.target_dim = width

    def forward(
        self,
        waveforms: Tensor,
        lengths: Tensor | None,
        context: ForwardContext,
        time_mask: Tensor | None = None,
    ) -> Frames:
        return Frames(self._convolve(waveforms, lengths, context.loss_weight))

    @one_graph()
    def _convolve(self, waveforms: Tensor, lengths: Tensor | None, loss_weight: Number) -> Tensor:
        x = waveforms[..., None]
        for block in self.blocks:
            x = block(x, lengths, loss_weight)
        return x
