"""data2vec 2.0 (Baevski et al., 2023): regress on an EMA teacher's layers, from masked copies of a clip."""

import math
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from earful.batch import Batch, Examples, Loss, Targets
from earful.errors import UserError
from earful.layers.convolution import convolve_time
from earful.layers.dropout import dropout
from earful.layers.graph import one_graph
from earful.layers.padding import gather_frames
from earful.layers.precision import standardise_channels
from earful.models.backbone import Backbone
from earful.models.transformer.encoder import Transformer
from earful.objectives.ema_teacher import (
    LIKELY_CAUSE,
    EmaTeacherConfig,
    SelfDistillation,
    stack_layers,
    standardised,
)
from earful.objectives.masking import positions, span_frames
from earful.progress import ForwardContext, Progress
from earful.settings import probability, setting

_GAP_NOISE = 0.01
_USUAL_GROUPS = 16
_LEAST_DEVIATION = {"target_deviation": 0.1, "prediction_deviation": 0.01}


@dataclass(frozen=True)
class Data2Vec2Config(EmaTeacherConfig):
    """data2vec 2.0"""

    num_masks: int = setting(8, "masked copies of each clip, which share the EMA teacher's pass", at_least=1)
    mask_prob: float = setting(0.5, "share of the frames that is masked, exactly", above=0, below=1)
    mask_length: int = setting(5, "20 ms steps per masked span", at_least=1)
    mask_prob_adjust: float = setting(
        0.05, "added to --mask-prob for the number of spans, as they overlap", at_least=0
    )
    decoder_dim: int = setting(384, "width of the decoder", at_least=1, architecture=True)
    decoder_layers: int = setting(4, "its convolutions", at_least=1, architecture=True)
    decoder_kernel: int = setting(7, "their kernel", at_least=1, architecture=True)
    decoder_groups: int | None = setting(
        None,
        f"their groups; none: {_USUAL_GROUPS}, or fewer if the widths demand it",
        at_least=1,
        architecture=True,
    )
    decoder_dropout: float = probability(0.1, "dropout on its input")


class Decoder(nn.Module):
    def __init__(self, config: Data2Vec2Config, inputs: int, outputs: int) -> None:
        super().__init__()
        self.config = config
        width = config.decoder_dim
        self.groups = config.decoder_groups or math.gcd(_USUAL_GROUPS, inputs, width)
        if inputs % self.groups or width % self.groups:
            raise UserError(f"--decoder-groups {self.groups} must divide the widths {inputs} and {width}.")
        self.convs = nn.ModuleList(
            nn.Conv1d(width if number else inputs, width, config.decoder_kernel, groups=self.groups)
            for number in range(config.decoder_layers)
        )
        self.projection = nn.Linear(width, outputs)

    @one_graph(draws=True)
    def forward(self, x: Tensor, masked: Tensor, kept: Tensor | None, gaps: Tensor | None) -> Tensor:
        """The predictions at `masked`. If `x` has only the frames `kept`, `gaps` stands in for the others."""
        x = dropout(x, self.config.decoder_dropout, self.training)
        if kept is not None and gaps is not None:
            x = gather_frames(torch.cat([x, gaps], dim=1), torch.cat([kept, masked], dim=1).argsort(1))
        for conv in self.convs:
            assert isinstance(conv, nn.Conv1d)
            y = convolve_time(x, conv.weight, conv.bias, padding=conv.weight.size(2) // 2, groups=self.groups)
            y = F.gelu(standardise_channels(y[:, : x.size(1)]))
            x = x + y if x.size(2) == y.size(2) else y
        return self.projection(gather_frames(x, masked))


class Data2Vec2(SelfDistillation):
    def __init__(self, config: Data2Vec2Config, backbone: Backbone) -> None:
        super().__init__(config, backbone)
        self.config = config
        encoder = backbone.encoder
        self.decoder = Decoder(config, encoder.output_dim, max(self.target_dims))
        # The convolutions in a Conformer or a Zipformer need every frame, so there masked ones stay.
        if isinstance(encoder, Transformer):
            if encoder.config.position_bias == "gated":
                raise UserError(
                    "--position-bias gated needs every frame, and this student drops the masked ones. "
                    "Use alibi or none, or --objective dinosr."
                )
            nn.init.zeros_(backbone.mask_vector).requires_grad_(False)

    def draw_targets(self, examples: Examples, rng: np.random.Generator) -> Targets:
        config = self.config
        frames = self.backbone.frontend.count_frames(examples.samples)
        rows = examples.rows * config.num_masks
        span = span_frames(config.mask_length, self.backbone.frontend.stride, rng)
        centres = rng.integers(
            frames, size=(rows, int(frames * (config.mask_prob + config.mask_prob_adjust) / span), 1)
        )
        covered = (centres + np.arange(span) - span // 2).clip(0, frames - 1).reshape(rows, -1)
        priority = rng.random((rows, frames))
        # Covered frames come first, and chance decides which are given up or added to meet the count.
        np.put_along_axis(priority, covered, np.take_along_axis(priority, covered, 1) - 1, 1)
        mask = priority.argsort(1).argsort(1) < max(1, int(frames * config.mask_prob))
        drawn = {"time_mask": torch.from_numpy(mask), "masked": positions(mask), "kept": positions(~mask)}
        return Targets(drawn, drawn["masked"].numel())

    def forward(self, batch: Batch, context: ForwardContext) -> Loss:
        backbone = self.backbone
        drawn = batch.targets.tensors
        count = batch.targets.count
        mask = drawn["time_mask"]
        masked = drawn["masked"]
        waveforms = batch.waveforms
        if backbone.frontend.reads_mask:
            embedded = backbone.embed(
                waveforms.repeat_interleave(self.config.num_masks, 0), context, None, mask
            )
        else:
            embedded = backbone.embed(waveforms, context)
        x = self._masked_copies(backbone.encoder_input(embedded), mask)
        if isinstance(backbone.encoder, Transformer):
            hidden = backbone.encoder.at_frames(x, drawn["kept"], context)
            predicted = self.decoder(hidden, masked, drawn["kept"], self.gaps(hidden, masked.size(1)))
        else:
            predicted = self.decoder(backbone.encoder(x, None, context), masked, None, None)
        layers = self.teacher_layers(waveforms, embedded, context)
        loss, agreed, moments = self._regress(predicted, masked, *layers)
        return Loss(loss, {"accuracy": (agreed, count), "moments": (moments, count)})

    def gaps(self, hidden: Tensor, frames: int) -> Tensor:
        return hidden.new_empty(len(hidden), frames, hidden.size(2)).normal_(std=_GAP_NOISE)

    @one_graph()
    def _masked_copies(self, x: Tensor, mask: Tensor) -> Tensor:
        if not self.backbone.frontend.reads_mask:
            x = x.repeat_interleave(self.config.num_masks, 0)
        return torch.where(mask[..., None], self.backbone.mask_vector, x)

    @one_graph()
    def _regress(self, predicted: Tensor, masked: Tensor, *layers: Tensor) -> tuple[Tensor, ...]:
        """The loss, the signs that agree, and each channel's first two moments of targets and predictions."""
        clips = stack_layers(standardised(layers)).mean(2)
        owners = torch.arange(len(masked), device=masked.device)[:, None] // self.config.num_masks
        targets = clips[owners, masked].flatten(0, 1)
        predicted = predicted.flatten(0, 1).float()
        width = targets.size(1)
        detached = predicted.detach()
        return (
            F.mse_loss(predicted, targets, reduction="sum") / math.sqrt(width),
            (detached * targets > 0).sum() / width,
            torch.stack([part.sum(0) for part in (targets, detached, targets.square(), detached.square())]),
        )

    def metrics(self, means: dict[str, np.ndarray], progress: Progress) -> dict[str, float]:
        first, second = np.split(means["moments"], 2)
        targets, predictions = np.maximum(0, second - first**2)
        error = means["loss"] * math.sqrt(len(targets))
        return super().metrics(means, progress) | {
            "trivial_accuracy": 0.5,
            "explained_variance": float(1 - error / max(targets.sum(), 1e-12)),
            "target_deviation": float(np.sqrt(targets).mean()),
            "prediction_deviation": float(np.sqrt(predictions).mean()),
        }

    def collapse(self, metrics: dict[str, float]) -> str | None:
        for name, least in _LEAST_DEVIATION.items():
            if metrics[name] < least:
                return (
                    f"The {name.partition('_')[0]}s are nearly constant ({name} {metrics[name]:.3f}, below "
                    f"{least}). {LIKELY_CAUSE}"
                )
        return None
