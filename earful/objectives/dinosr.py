"""DinoSR (Liu et al., 2023): predict the clusters of an EMA teacher's layers, which are found online."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from earful.batch import Batch, Examples, Loss, Targets
from earful.layers.graph import one_graph
from earful.layers.padding import gather_frames, standardise_over_time
from earful.layers.precision import without_autocast
from earful.models.backbone import Backbone
from earful.objectives.ema_teacher import (
    LIKELY_CAUSE,
    EmaTeacherConfig,
    SelfDistillation,
    stack_layers,
    standardised,
)
from earful.objectives.masked_prediction import code_collapse, code_metrics, code_statistics, score_codes
from earful.objectives.masking import MaskConfig, Masker
from earful.progress import ForwardContext, Progress
from earful.settings import setting


@dataclass(frozen=True)
class DinoSrConfig(EmaTeacherConfig, MaskConfig):
    """DinoSR"""

    mask_prob: float = setting(0.8, MaskConfig.rules()["mask_prob"].help, above=0, at_most=1)
    codebook_size: int = setting(
        256, "entries in each target layer's codebook", at_least=2, architecture=True
    )
    codebook_decay: float = setting(0.9, "EMA decay of the codebooks' entries", above=0, below=1)
    dinosr_heads: str = setting(
        "final",
        "what each head reads: the student's output or, as in SpidR, its own layer",
        choices=("final", "per-layer"),
        architecture=True,
    )
    settle_after: int = setting(
        200_000, "updates after which the EMA teacher and the front end no longer change", at_least=1
    )


class DinoSr(SelfDistillation):
    sums: Tensor  # (codebooks, entries, width). An entry is its sum ÷ its count.
    counts: Tensor

    copied = ("position.",)

    def __init__(self, config: DinoSrConfig, backbone: Backbone) -> None:
        super().__init__(config, backbone)
        self.config = config
        size = config.codebook_size
        self.masker = Masker(config, backbone)
        entries = [standardise_over_time(torch.randn(1, size, width), None) for width in self.target_dims]
        self.register_buffer("sums", stack_layers(entries)[0].transpose(0, 1).contiguous())
        self.register_buffer("counts", torch.ones(self.target_layers, size))
        self.per_layer = config.dinosr_heads == "per-layer"
        width = max(self.target_dims) if self.per_layer else backbone.encoder.output_dim
        self.head = nn.Linear(width, self.target_layers * size)  # All heads, one after another.

    def draw_targets(self, examples: Examples, rng: np.random.Generator) -> Targets:
        drawn = self.masker(examples, rng)
        return Targets(drawn, drawn["masked"].numel())

    def forward(self, batch: Batch, context: ForwardContext) -> Loss:
        backbone = self.backbone
        drawn = batch.targets.tensors
        embedded = backbone.embed(batch.waveforms, context, time_mask=drawn["time_mask"])
        if self._is_frozen(context.progress.updates + 1):
            embedded = replace(embedded, normed=embedded.normed.detach())
        x = backbone.encoder_input(embedded, drawn["time_mask"], drawn.get("channel_mask"))
        output, taps = backbone.encoder.tap(x, context, self.target_layers if self.per_layer else 0)
        layers = self.teacher_layers(batch.waveforms, embedded, context)
        labels, sums = self._cluster(drawn["masked"], *layers)
        loss, *counts = self._predict(labels, drawn["masked"], *(taps or [output]))
        return Loss(
            loss,
            code_statistics(counts, batch.targets.count),
            {"sums": sums, "counts": counts[1].detach().clone()},
        )

    @one_graph()
    def _cluster(self, masked: Tensor, *layers: Tensor) -> tuple[Tensor, Tensor]:
        """Each masked frame's nearest entries, (rows, masked, codebooks), and each entry's sum of frames."""
        count, size, width = self.sums.shape
        with without_autocast(masked.device):
            frames = stack_layers([gather_frames(layer, masked) for layer in standardised(layers)])
            entries = self.sums / self.counts[..., None]
            closeness = 2 * torch.einsum("btkd,kvd->btkv", frames, entries) - entries.square().sum(2)
        labels = closeness.argmax(3)
        rows = labels + torch.arange(0, count * size, size, device=labels.device)
        sums = frames.new_zeros(count * size, width).index_add_(0, rows.flatten(), frames.flatten(0, 2))
        return labels, sums.view_as(self.sums)

    @one_graph()
    def _predict(self, labels: Tensor, masked: Tensor, *hidden: Tensor) -> tuple[Tensor, ...]:
        x = stack_layers([gather_frames(each, masked) for each in hidden]).flatten(0, 1)
        heads = self.counts.shape
        if self.per_layer:
            weight = self.head.weight.unflatten(0, heads)
            logits = torch.einsum("nkd,kvd->nkv", x, weight) + self.head.bias.view(heads)
        else:
            logits = self.head(x[:, 0]).unflatten(1, heads)
        return score_codes(logits, labels.flatten(0, 1))

    def after_update(self, progress: Progress, sums: dict[str, Tensor]) -> None:
        super().after_update(progress, sums)
        step = (sums["counts"] > 0) * (1 - self.config.codebook_decay)  # An entry without frames stays.
        self.sums.lerp_(sums["sums"], step[..., None])
        self.counts.lerp_(sums["counts"], step)

    def ema_decay(self, progress: Progress) -> float:
        return 1.0 if self._is_frozen(progress.updates) else super().ema_decay(progress)

    def frozen_parameters(self, progress: Progress) -> list[Tensor]:
        if not self._is_frozen(progress.updates + 1):
            return []
        parts = self.backbone.frontend, self.backbone.norm, self.backbone.projection
        return [parameter for part in parts for parameter in part.parameters()]

    def _is_frozen(self, update: int) -> bool:
        return update > self.config.settle_after

    def metrics(self, means: dict[str, np.ndarray], progress: Progress) -> dict[str, float]:
        return super().metrics(means, progress) | code_metrics(means)

    def collapse(self, metrics: dict[str, float]) -> str | None:
        return code_collapse(metrics, LIKELY_CAUSE)
