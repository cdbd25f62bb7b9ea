"""A front end and an encoder, joined in two steps: embed, then encode."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from earful.config import Settings, probability, setting
from earful.errors import UserError
from earful.layers.dropout import dropout
from earful.layers.padding import padding_mask, standardise_over_time, zero_padding
from earful.layers.precision import LayerNorm
from earful.layers.scale_grad import scale_grad
from earful.progress import Clock


@dataclass(frozen=True)
class BackboneConfig(Settings):
    """Backbone"""

    do_normalize: bool = setting(False, "bring each clip to zero mean and unit variance", architecture=True)
    dropout_input: float = probability(0.1, "dropout on the encoder's input")
    feature_grad_mult: float = setting(0.1, "factor on the front end's gradient; 0 freezes it", at_least=0)


@dataclass(frozen=True)
class Frames:
    features: Tensor  # (batch, frames, output_dim)
    # (batch, frames, target_dim): each frame alone and unmasked. `None` if the features are just that.
    targets: Tensor | None = None


class Frontend(nn.Module, ABC):
    """Turns 16 kHz audio into frames at 50 Hz."""

    output_dim: int
    target_dim: int
    count_frames: Callable[[Any], Any]  # Samples -> frames, for ints and tensors. It holds no weights.

    @abstractmethod
    def forward(self, waveforms: Tensor, lengths: Tensor | None, time_mask: Tensor | None = None) -> Frames:
        """`waveforms` is (batch, samples). No frame may reveal a masked one, windows' overlap aside."""


class Encoder(nn.Module, ABC):
    input_dim: int
    output_dim: int
    num_layers: int

    @abstractmethod
    def forward(self, x: Tensor, lengths: Tensor | None, layer: int | None = None) -> Tensor:
        """(batch, frames, input_dim) -> the output of `layer`, counted from 1, or of the whole encoder."""


@dataclass(frozen=True)
class Embedded:
    raw: Tensor  # (batch, frames, front end's width): what the feature penalty reads.
    normed: Tensor  # The same after LayerNorm.
    targets: Tensor  # What a quantiser reads.
    lengths: Tensor | None


class Backbone(nn.Module):
    def __init__(self, config: BackboneConfig, frontend: Frontend, encoder: Encoder, clock: Clock) -> None:
        super().__init__()
        self.config = config
        self.clock = clock
        self.frontend = frontend
        self.norm = LayerNorm(frontend.output_dim)
        same_width = frontend.output_dim == encoder.input_dim
        self.projection = nn.Identity() if same_width else nn.Linear(frontend.output_dim, encoder.input_dim)
        self.mask_vector = nn.Parameter(torch.rand(encoder.input_dim))
        self.encoder = encoder
        if config.feature_grad_mult == 0:
            frontend.requires_grad_(False)

    def embed(
        self, waveforms: Tensor, lengths: Tensor | None = None, time_mask: Tensor | None = None
    ) -> Embedded:
        if self.config.do_normalize:
            waveforms = standardise_over_time(waveforms[..., None], lengths)[..., 0]
        frames: Frames = self.frontend(waveforms, lengths, time_mask)
        raw = scale_grad(frames.features, self.config.feature_grad_mult)
        normed = self.norm(raw)
        frame_lengths = None if lengths is None else self.frontend.count_frames(lengths).clamp(min=0)
        return Embedded(raw, normed, normed if frames.targets is None else frames.targets, frame_lengths)

    def encode(
        self,
        embedded: Embedded,
        time_mask: Tensor | None = None,
        channel_mask: Tensor | None = None,
        layer: int | None = None,
    ) -> Tensor:
        """The masks are (batch, frames) and (batch, channels), true where the input is hidden."""
        x = dropout(self.projection(embedded.normed), self.config.dropout_input, self.training)
        x = x.to(self.mask_vector.dtype)  # The residual stream is not rounded to half precision.
        if time_mask is not None:
            x = torch.where(time_mask[..., None], self.mask_vector, x)
        if channel_mask is not None:
            x = x.masked_fill(channel_mask[:, None, :], 0)
        return self.encoder(x, embedded.lengths, layer)

    def extract_features(
        self, waveforms: Tensor, lengths: Tensor | None = None, layer: int | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return features (batch, frames, width) at 50 Hz, zero where padded, and each row's frame count.

        `waveforms` is raw 16 kHz audio, (batch, samples), and `lengths` counts each row's samples.
        `layer` counts from 1; `None` is the encoder's output.
        """
        lengths = None if lengths is None else torch.as_tensor(lengths)
        self._check_request(waveforms, lengths, layer)
        waveforms = waveforms.to(self.mask_vector.dtype)
        if lengths is not None:
            lengths = lengths.to(waveforms.device)
            waveforms = zero_padding(waveforms[..., None], padding_mask(lengths, waveforms.size(1)))[..., 0]
        embedded = self.embed(waveforms, lengths)
        features = self.encode(embedded, layer=layer)
        rows, frames, _ = features.shape
        if embedded.lengths is None:
            return features, torch.full((rows,), frames, device=features.device)
        return zero_padding(features, padding_mask(embedded.lengths, frames)), embedded.lengths

    def _check_request(self, waveforms: Tensor, lengths: Tensor | None, layer: int | None) -> None:
        if not isinstance(waveforms, Tensor) or waveforms.dim() != 2 or not waveforms.is_floating_point():
            raise UserError("waveforms must be a floating-point tensor of shape (batch, samples).")
        rows, samples = waveforms.shape
        if self.frontend.count_frames(samples) < 1:
            raise UserError(f"waveforms has {samples} samples per row, too few for one frame.")
        if lengths is not None and (
            lengths.shape != (rows,)
            or lengths.is_floating_point()
            or lengths.min() < 0
            or lengths.max() > samples
        ):
            raise UserError(f"lengths must hold {rows} whole numbers of samples, each from 0 to {samples}.")
        if layer is not None and not 1 <= layer <= self.encoder.num_layers:
            raise UserError(f"layer must be from 1 to {self.encoder.num_layers}, or None; it is {layer}.")
