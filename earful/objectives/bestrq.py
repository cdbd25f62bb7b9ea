"""BEST-RQ (Chiu et al., 2022): predict a fixed random quantiser's codes for the masked filter banks."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from earful.batch import Batch, Examples, Loss, Targets
from earful.errors import UserError
from earful.layers.graph import one_graph
from earful.layers.padding import gather_frames, standardise_over_time
from earful.layers.precision import without_autocast
from earful.models.backbone import Backbone
from earful.models.fbank_frontend import LogMel
from earful.objective import Objective
from earful.objectives.masked_prediction import code_collapse, code_metrics, code_statistics, score_codes
from earful.objectives.masking import positions
from earful.progress import ForwardContext, Progress
from earful.settings import Settings, setting

_MEL_BINS = 80
_GROUP = 2  # 20 ms steps that share a code, which makes four mel frames.
_STACKED = 2 * _GROUP


@dataclass(frozen=True)
class BestRqConfig(Settings):
    """BEST-RQ"""

    mask_prob: float = setting(
        0.6, "share of the frames that is masked; spans do not overlap", above=0, below=1
    )
    mask_length: int = setting(_GROUP, "20 ms steps per masked span, an even number", at_least=_GROUP)
    num_codebooks: int = setting(1, "quantisers, each with a head of its own", at_least=1, architecture=True)
    codebook_size: int = setting(8192, "entries per codebook", at_least=2, architecture=True)
    codebook_dim: int = setting(16, "width of an entry", at_least=2, architecture=True)

    def check(self) -> None:
        if self.mask_length % _GROUP:
            raise UserError(f"--mask-length must be even, not {self.mask_length}: two steps share a code.")


class BestRq(Objective):
    projections: Tensor
    codebooks: Tensor

    def __init__(self, config: BestRqConfig, backbone: Backbone) -> None:
        super().__init__()
        self.config = config
        self.backbone = backbone
        self.group = _GROUP // backbone.frontend.stride  # In frames.
        self.log_mel = LogMel(_MEL_BINS)
        count, size, width = config.num_codebooks, config.codebook_size, config.codebook_dim
        projections = [
            nn.init.xavier_uniform_(torch.empty(_STACKED * _MEL_BINS, width)) for _ in range(count)
        ]
        self.register_buffer("projections", torch.stack(projections))
        self.register_buffer("codebooks", F.normalize(torch.randn(count, size, width), dim=-1))
        self.head = nn.Linear(backbone.encoder.output_dim, count * size)

    def draw_targets(self, examples: Examples, rng: np.random.Generator) -> Targets:
        frames = self.backbone.frontend.count_frames(examples.samples)
        span = self.group * min(self.config.mask_length // _GROUP, max(1, frames // (2 * self.group)))
        slots = frames // span
        count = int(np.clip(self.config.mask_prob * slots + rng.random(), 1, max(1, slots - 1)))
        chosen = rng.permuted(np.tile(np.arange(slots) < count, (examples.rows, 1)), axis=1)
        mask = np.pad(chosen.repeat(span, axis=1), ((0, 0), (0, frames - slots * span)))
        groups = positions(chosen.repeat(span // self.group, axis=1))
        return Targets({"time_mask": torch.from_numpy(mask), "groups": groups}, groups.numel())

    def forward(self, batch: Batch, context: ForwardContext) -> Loss:
        mask = batch.targets.tensors["time_mask"]
        groups = batch.targets.tensors["groups"]
        hidden = self.backbone.encode(
            self.backbone.embed(batch.waveforms, context, time_mask=mask), context, mask
        )
        loss, *counts = self._predict(hidden, self.log_mel(batch.waveforms), groups)
        return Loss(loss, code_statistics(counts, batch.targets.count))

    @one_graph()
    def _predict(self, hidden: Tensor, mel: Tensor, groups: Tensor) -> tuple[Tensor, ...]:
        pooled = _members(hidden, groups, self.group).mean(2)
        logits = self.head(pooled).flatten(0, 1).unflatten(1, self.codebooks.shape[:2])
        with without_autocast(mel.device):
            # A clip has one mel frame fewer than its last group may need.
            normed = F.pad(standardise_over_time(mel.float(), None), (0, 0, 0, 1))
            stacked = _members(normed, groups, _STACKED).flatten(0, 1).flatten(1)
            labels = (stacked @ self.projections @ self.codebooks.mT).argmax(2).T
        return score_codes(logits, labels)

    def metrics(self, means: dict[str, np.ndarray], progress: Progress) -> dict[str, float]:
        return super().metrics(means, progress) | code_metrics(means)

    def collapse(self, metrics: dict[str, float]) -> str | None:
        return code_collapse(metrics, "The quantiser never changes, so check that the audio is not silent.")


def _members(x: Tensor, groups: Tensor, size: int) -> Tensor:
    """(rows, frames, width), (rows, count) -> (rows, count, size, width)"""
    frames = groups[..., None] * size + torch.arange(size, device=x.device)
    return gather_frames(x, frames.flatten(1)).unflatten(1, (-1, size))
