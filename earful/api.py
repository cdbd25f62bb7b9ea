"""A pretrained model as a part of someone else's. docs/python.md describes it."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from earful.config.model import BackboneSettings, load_backbone
from earful.errors import UserError
from earful.interop.sources import announce_exceptions, open_model
from earful.layers.padding import padding_mask, zero_padding
from earful.models.backbone import Embedded, trim
from earful.models.conv_frontend import ConvFrontendConfig
from earful.models.layer_stack import LayerStackConfig
from earful.models.zipformer.schedules import RegulariserConfig
from earful.objectives.masking import MaskConfig, padded_span_mask, span_frames
from earful.progress import AFTER_TRAINING
from earful.settings import Settings

Lengths = Tensor | Sequence[int] | None


class SpeechModel(nn.Module):
    """A front end and an encoder. Make one with `earful.load`.

    `waveforms` is raw 16 kHz audio, (batch, samples), and `lengths` counts each row's samples. Features
    are (batch, frames, width), zero where padded, and come with each row's frame count. The output has
    `frame_rate` frames a second, and so have the layers, unless an output adapter halves their rate.
    """

    def __init__(self, source: Path, layerdrop: float, mask_prob: float, mask_length: int) -> None:
        super().__init__()
        self._masks = MaskConfig(mask_prob, mask_length)
        checkpoint = open_model(source)
        announce_exceptions(checkpoint)
        stored = BackboneSettings.of(checkpoint)
        if layerdrop and not isinstance(stored.encoder, LayerStackConfig):
            raise UserError(f"layerdrop needs a Transformer or a Conformer, unlike {source}. Leave it out.")
        parts = (_without_regularisers(part, layerdrop) for part in (stored.frontend, stored.encoder))
        plain = BackboneSettings(replace(stored.common, feature_grad_mult=1.0), *parts)
        self.backbone = load_backbone(checkpoint, plain)
        self.backbone.mask_vector.requires_grad_(mask_prob > 0)  # DDP rejects an unused parameter.
        self.num_layers: int = self.backbone.encoder.num_layers
        self.output_dim: int = self.backbone.output_dim
        self.frame_rate: int = self.backbone.frame_rate

    def forward(
        self, waveforms: Tensor, lengths: Lengths = None, layer: int | None = None
    ) -> tuple[Tensor, Tensor]:
        if layer is not None and layer not in range(1, self.num_layers + 1):
            raise UserError(f"layer must be from 1 to {self.num_layers}, or None; it is {layer}.")
        embedded, x = self._embed(waveforms, lengths)
        encoded = self.backbone.encoder(x, embedded.lengths, AFTER_TRAINING, layer)
        if layer:
            return trim(encoded, embedded.lengths)
        return trim(*self.backbone.finish(encoded, embedded.lengths))

    def extract_features(
        self, waveforms: Tensor, lengths: Lengths = None, layer: int | None = None
    ) -> tuple[Tensor, Tensor]:
        """The output of `layer`, counted from 1. `None` is the model's output."""
        return self(waveforms, lengths, layer)

    def extract_layers(self, waveforms: Tensor, lengths: Lengths = None) -> tuple[list[Tensor], Tensor]:
        """The outputs of all `num_layers` layers."""
        embedded, x = self._embed(waveforms, lengths)
        outputs = self.backbone.encoder.each_layer(x, embedded.lengths, AFTER_TRAINING)
        trimmed = [trim(output, embedded.lengths) for output in outputs]
        return [features for features, _ in trimmed], trimmed[0][1]

    def freeze_frontend(self) -> Self:
        self.backbone.frontend.requires_grad_(False)
        return self

    def freeze(self) -> Self:
        return self.requires_grad_(False)

    def _embed(self, waveforms: Tensor, lengths: Lengths) -> tuple[Embedded, Tensor]:
        backbone = self.backbone
        count_frames = backbone.frontend.count_frames
        if not isinstance(waveforms, Tensor) or waveforms.dim() != 2 or not waveforms.is_floating_point():
            raise UserError("waveforms must be a floating-point tensor of shape (batch, samples).")
        rows, samples = waveforms.shape
        if count_frames(samples) < 1:
            raise UserError(f"waveforms has {samples} samples per row, too few for one frame.")
        waveforms = waveforms.to(backbone.mask_vector.dtype)
        if lengths is not None:
            lengths = torch.as_tensor(lengths, device=waveforms.device)
            if (
                lengths.shape != (rows,)
                or lengths.is_floating_point()
                or lengths.ne(lengths.clamp(0, samples)).any()
            ):
                raise UserError(
                    f"lengths must hold {rows} whole numbers of samples, each from 0 to {samples}."
                )
            waveforms = zero_padding(waveforms[..., None], padding_mask(lengths, samples))[..., 0]
        mask = None
        if self.training and self._masks.mask_prob:
            row_samples = [samples] * rows if lengths is None else lengths.tolist()
            frames = [max(0, count_frames(count)) for count in row_samples]
            rng = np.random.default_rng(int(torch.randint(2**62, (), device="cpu")))
            span = span_frames(self._masks.mask_length, backbone.frontend.stride, rng)
            mask = padded_span_mask(frames, count_frames(samples), self._masks.mask_prob, span, rng)
            mask = mask.to(waveforms.device)
        embedded = backbone.embed(waveforms, AFTER_TRAINING, lengths, mask)
        return embedded, backbone.encoder_input(embedded, mask)


def _without_regularisers(part: Settings, layerdrop: float) -> Settings:
    """Whatever pretraining used, another program expects plain gradients and every layer."""
    if isinstance(part, ConvFrontendConfig):
        return replace(part, conv_grad_scale=1.0, conv_abs_limit=0.0)
    if isinstance(part, LayerStackConfig):
        return replace(part, encoder_layerdrop=layerdrop)
    return replace(part, regularisers=False) if isinstance(part, RegulariserConfig) else part


class WeightedSum(nn.Module):
    """A learned blend of all of a model's layers, each standardised so that none prevails by its size."""

    def __init__(self, model: SpeechModel) -> None:
        super().__init__()
        self.model = model
        if model.backbone.adapter:
            model.backbone.adapter.requires_grad_(False)  # DDP rejects an unused parameter.
        self.output_dim = model.backbone.encoder.output_dim
        self.logits = nn.Parameter(model.backbone.mask_vector.new_zeros(model.num_layers))

    @property
    def weights(self) -> Tensor:
        return self.logits.softmax(0)

    def forward(self, waveforms: Tensor, lengths: Lengths = None) -> tuple[Tensor, Tensor]:
        layers, frames = self.model.extract_layers(waveforms, lengths)
        layers[-1] = self.model.backbone.encoder.finish(layers)  # So that no parameter is left unused.
        # As between a Zipformer's stacks, a narrower layer is filled up with zeros.
        blend = sum(
            weight * F.pad(F.layer_norm(layer, layer.shape[-1:]), (0, self.output_dim - layer.size(-1)))
            for weight, layer in zip(self.weights, layers, strict=True)
        )
        assert isinstance(blend, Tensor)
        return zero_padding(blend, padding_mask(frames, blend.size(1))), frames
