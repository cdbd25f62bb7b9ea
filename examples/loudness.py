"""A plug-in: an objective that predicts whether a masked frame is louder than its clip's mean.

earful pretrain --plugin loudness.py --objective loudness --loud-above 3
"""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import earful


@dataclass(frozen=True)
class LoudnessConfig(earful.MaskedPredictionConfig):
    """Loudness"""

    loud_above: float = earful.setting(2.0, "times the clip's mean power", above=0)


class Loudness(earful.MaskedPrediction):
    needs = earful.Needs(audio=True)

    def __init__(self, config: LoudnessConfig, backbone: earful.Backbone) -> None:
        super().__init__(config, backbone)
        self.config = config
        self.head = nn.Linear(backbone.encoder.output_dim, 2)

    def draw_targets(self, examples: earful.Examples, rng: np.random.Generator) -> earful.Targets:
        drawn = self.masker(examples, rng)
        audio = torch.tensor(np.stack(examples.audio))
        hop = earful.FRAME_HOP * self.backbone.frontend.stride
        power = audio.unfold(1, earful.FRAME_WINDOW, hop).square().mean(2)  # (rows, frames)
        loud = power > self.config.loud_above * power.mean(1, keepdim=True)
        drawn["loud"] = loud.gather(1, drawn["masked"]).long()  # (rows, masked frames)
        return earful.Targets(drawn, count=drawn["masked"].numel())

    def forward(self, batch: earful.Batch, context: earful.ForwardContext) -> earful.Loss:
        targets = batch.targets.tensors
        _, hidden, penalty = self.masked_pass(batch, context)
        logits = self.head(earful.gather_frames(hidden, targets["masked"])).float() / self.config.logit_temp
        loss = F.cross_entropy(logits.mT, targets["loud"], reduction="sum")
        correct = (logits.argmax(2) == targets["loud"]).sum()
        return earful.Loss(loss + penalty, {"accuracy": (correct, batch.targets.count)})


earful.register_objective("loudness", Loudness, LoudnessConfig)
