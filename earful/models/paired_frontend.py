"""--frame-rate 25: any front end, with its frames joined in pairs."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from earful.models.backbone import Frames, Frontend
from earful.progress import ForwardContext


class PairedFrontend(Frontend):
    """A frame without a partner is dropped."""

    stride = 2

    def __init__(self, single: Frontend) -> None:
        super().__init__()
        self.single = single
        self.output_dim = 2 * single.output_dim
        self.target_dim = 2 * single.target_dim
        self.reads_mask = single.reads_mask
        count_single = single.count_frames

        def count_frames(samples: Any) -> Any:
            return count_single(samples) // 2

        self.count_frames = count_frames

    def forward(
        self,
        waveforms: Tensor,
        lengths: Tensor | None,
        context: ForwardContext,
        time_mask: Tensor | None = None,
    ) -> Frames:
        if time_mask is not None and self.reads_mask:
            time_mask = F.pad(time_mask.repeat_interleave(2, 1), (0, 1))
            time_mask = time_mask[:, : self.single.count_frames(waveforms.size(1))]
        frames: Frames = self.single(waveforms, lengths, context, time_mask)
        targets = frames.quantiser_input
        return Frames(_pairs(frames.features), None if targets is None else _pairs(targets))


def _pairs(x: Tensor) -> Tensor:
    """(batch, frames, width) -> (batch, frames // 2, 2 × width)"""
    return torch.cat([x[:, :-1:2], x[:, 1::2]], dim=2)
