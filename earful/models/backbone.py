"""A front end and an encoder, joined in two steps: embed, then encode."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from earful.batch import FRAME_RATE
from earful.errors import UserError
from earful.layers.dropout import dropout
from earful.layers.gradients import scale_grad
from earful.layers.graph import one_graph
from earful.layers.padding import padding_mask, standardise_over_time, zero_padding
from earful.layers.precision import LayerNorm
from earful.models.output_adapter import OutputAdapter
from earful.progress import AFTER_TRAINING, ForwardContext
from earful.settings import Settings, probability, setting

FRONTEND_WITH_WEIGHTS = ("a front end with weights", lambda settings: settings.frontend != "kaldi")


@dataclass(frozen=True)
class BackboneConfig(Settings):
    """Backbone"""

    frame_rate: int = setting(
        FRAME_RATE,
        "frames per second in the encoder; 25 joins the front end's in pairs, and halves the encoder's work",
        choices=(FRAME_RATE, FRAME_RATE // 2),
        architecture=True,
    )
    do_normalize: bool = setting(False, "bring each clip to zero mean and unit variance", architecture=True)
    normalize_eps: float = setting(
        1e-5,
        "added to that variance",
        above=0,
        architecture=True,
        needs=("--do-normalize 1", lambda settings: settings.do_normalize),
    )
    always_project: bool = setting(
        False, "map to the encoder's width even from the same width, as transformers does", architecture=True
    )
    output_adapter_dim: int = setting(
        0,
        "width of an adapter between the encoder and a recogniser's heads; 0: none",
        at_least=0,
        architecture=True,
    )
    output_adapter_convs: int = setting(
        0,
        "its convolutions; 0: it is w2v-BERT 2.0's adapter, which has attention and gives 25 Hz",
        at_least=0,
        architecture=True,
        needs=("--output-adapter-dim above 0", lambda settings: settings.output_adapter_dim),
    )
    dropout_input: float = probability(0.1, "dropout on the encoder's input")
    feature_grad_mult: float = setting(
        0.1, "factor on the front end's gradient; 0 freezes it", at_least=0, needs=FRONTEND_WITH_WEIGHTS
    )

    def check(self) -> None:
        if self.frame_rate != FRAME_RATE and self.output_adapter_dim and not self.output_adapter_convs:
            raise UserError(
                "w2v-BERT's output adapter would halve 25 Hz again. Give --output-adapter-convs 3."
            )


@dataclass(frozen=True)
class Frames:
    features: Tensor  # (batch, frames, output_dim)
    # (batch, frames, target_dim): each frame alone and unmasked. `None` if the features are just that.
    quantiser_input: Tensor | None = None


class Frontend(nn.Module, ABC):
    """Turns 16 kHz audio into frames at 50 Hz."""

    output_dim: int
    target_dim: int
    stride = 1  # The 50 Hz frames that each of its own stands for.
    reads_mask = False  # Whether its frames depend on `time_mask`.
    count_frames: Callable[[Any], Any]  # Samples -> frames, for ints and tensors. It holds no weights.

    @abstractmethod
    def forward(
        self,
        waveforms: Tensor,
        lengths: Tensor | None,
        context: ForwardContext,
        time_mask: Tensor | None = None,
    ) -> Frames:
        """`waveforms` is (batch, samples). No frame may reveal a masked one, windows' overlap aside."""


class Encoder(nn.Module, ABC):
    input_dim: int
    output_dim: int
    layer_dims: tuple[int, ...]
    stride = 1  # The backbone sets it to its front end's.

    @property
    def num_layers(self) -> int:
        return len(self.layer_dims)

    @abstractmethod
    def each_layer(self, x: Tensor, lengths: Tensor | None, context: ForwardContext) -> Iterator[Tensor]:
        """(batch, frames, input_dim) -> the output of every layer, a dropped one included."""

    @abstractmethod
    def finish(self, outputs: list[Tensor]) -> Tensor:
        """The encoder's output, from those of all its layers."""

    def forward(
        self, x: Tensor, lengths: Tensor | None, context: ForwardContext, layer: int | None = None
    ) -> Tensor:
        """The output of `layer`, counted from 1, or of the whole encoder."""
        outputs = list(islice(self.each_layer(x, lengths, context), layer))
        return outputs[-1] if layer else self.finish(outputs)

    def tap(self, x: Tensor, context: ForwardContext, count: int) -> tuple[Tensor, list[Tensor]]:
        """The output, and what the top `count` layers offer as targets. None of those is dropped."""
        outputs = list(self.each_layer(x, None, context))
        return self.finish(outputs), outputs[len(outputs) - count :]


@dataclass(frozen=True)
class Embedded:
    raw: Tensor  # (batch, frames, front end's width): what the feature penalty reads.
    normed: Tensor  # The same after LayerNorm.
    quantiser_input: Tensor
    lengths: Tensor | None


def trim(features: Tensor, lengths: Tensor | None) -> tuple[Tensor, Tensor]:
    """Set the padded frames to zero, and count the others."""
    rows, frames, _ = features.shape
    if lengths is None:
        return features, torch.full((rows,), frames, device=features.device)
    return zero_padding(features, padding_mask(lengths, frames)), lengths


class Backbone(nn.Module):
    def __init__(
        self,
        config: BackboneConfig,
        frontend: Frontend,
        encoder: Encoder,
        adapter: OutputAdapter | None = None,
    ) -> None:
        super().__init__()
        self.config = config
        self.frontend = frontend
        self.norm = LayerNorm(frontend.output_dim)
        projects = config.always_project or frontend.output_dim != encoder.input_dim
        self.projection = nn.Linear(frontend.output_dim, encoder.input_dim) if projects else nn.Identity()
        self.mask_vector = nn.Parameter(torch.rand(encoder.input_dim))
        self.encoder = encoder
        encoder.stride = frontend.stride
        self.adapter = adapter
        # These describe the output. The encoder's layers are always at the front end's rate.
        self.output_dim = (adapter or encoder).output_dim
        self._stride = adapter.stride if adapter else 1
        self.frame_rate = config.frame_rate // self._stride
        if config.feature_grad_mult == 0:
            frontend.requires_grad_(False)

    def count_frames(self, samples: Any) -> Any:
        """Of the output, for ints and tensors."""
        return self._strided(self.frontend.count_frames(samples))

    def _strided(self, frames: Any) -> Any:
        return (frames + self._stride - 1) // self._stride

    def embed(
        self,
        waveforms: Tensor,
        context: ForwardContext,
        lengths: Tensor | None = None,
        time_mask: Tensor | None = None,
    ) -> Embedded:
        if self.config.do_normalize:
            normed = standardise_over_time(waveforms[..., None], lengths, self.config.normalize_eps)
            waveforms = normed[..., 0]
        frames: Frames = self.frontend(waveforms, lengths, context, time_mask)
        raw = scale_grad(frames.features, self.config.feature_grad_mult)
        normed = self.norm(raw)
        frame_lengths = None if lengths is None else self.frontend.count_frames(lengths).clamp(min=0)
        return Embedded(
            raw, normed, normed if frames.quantiser_input is None else frames.quantiser_input, frame_lengths
        )

    def encoder_input(
        self, embedded: Embedded, time_mask: Tensor | None = None, channel_mask: Tensor | None = None
    ) -> Tensor:
        """The masks are (batch, frames) and (batch, channels), true where the input is hidden."""
        return self._project(embedded.normed, time_mask, channel_mask)

    @one_graph(draws=True)
    def _project(self, normed: Tensor, time_mask: Tensor | None, channel_mask: Tensor | None) -> Tensor:
        x = dropout(self.projection(normed), self.config.dropout_input, self.training)
        x = x.to(self.mask_vector.dtype)  # The residual stream is not rounded to half precision.
        if time_mask is not None:
            x = torch.where(time_mask[..., None], self.mask_vector, x)
        return x if channel_mask is None else x.masked_fill(channel_mask[:, None, :], 0)

    def encode(
        self,
        embedded: Embedded,
        context: ForwardContext,
        time_mask: Tensor | None = None,
        channel_mask: Tensor | None = None,
        layer: int | None = None,
    ) -> Tensor:
        x = self.encoder_input(embedded, time_mask, channel_mask)
        return self.encoder(x, embedded.lengths, context, layer)

    def finish(self, encoded: Tensor, lengths: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """From the encoder's output and its frame counts to the backbone's."""
        if self.adapter is None:
            return encoded, lengths
        output = self.adapter(encoded, padding_mask(lengths, encoded.size(1)))
        return output, None if lengths is None else self._strided(lengths)

    def each_layer(self, waveforms: Tensor, lengths: Tensor | None) -> Iterator[Tensor]:
        """Features without masking. Padded frames are not zeroed."""
        embedded = self.embed(waveforms, AFTER_TRAINING, lengths)
        return self.encoder.each_layer(self.encoder_input(embedded), embedded.lengths, AFTER_TRAINING)

    def extract_features(
        self, waveforms: Tensor, lengths: Tensor | None = None, layer: int | None = None
    ) -> tuple[Tensor, Tensor]:
        """Features without masking, and each row's frame count. Padding must be finite."""
        embedded = self.embed(waveforms, AFTER_TRAINING, lengths)
        encoded = self.encode(embedded, AFTER_TRAINING, layer=layer)
        return trim(encoded, embedded.lengths) if layer else trim(*self.finish(encoded, embedded.lengths))
