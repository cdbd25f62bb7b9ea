"""What the objectives that predict a code at each masked frame share: the pass, the loss and the metrics."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from earful.batch import Batch, Statistics
from earful.models.backbone import FRONTEND_WITH_WEIGHTS, Backbone, Embedded
from earful.objective import Objective
from earful.objectives.masking import MaskConfig, Masker
from earful.progress import ForwardContext
from earful.settings import setting

LEAST_PERPLEXITY = 1.5
CAUSE_OF_CONSTANT_PREDICTIONS = (
    "The likely cause is a high learning rate, a short warm-up or little audio per update."
)


@dataclass(frozen=True)
class MaskedPredictionConfig(MaskConfig):
    mask_prob: float = setting(0.65, MaskConfig.rules()["mask_prob"].help, above=0, at_most=1)
    logit_temp: float = setting(0.1, "temperature that divides the logits", above=0)
    feature_penalty: float = setting(
        10.0, "weight of the mean square of the front end's output", at_least=0, needs=FRONTEND_WITH_WEIGHTS
    )


class MaskedPrediction(Objective):
    def __init__(self, config: MaskedPredictionConfig, backbone: Backbone) -> None:
        super().__init__()
        self.backbone = backbone
        self.masker = Masker(config, backbone)
        self.penalty_weight = config.feature_penalty

    def masked_pass(self, batch: Batch, context: ForwardContext) -> tuple[Embedded, Tensor, Tensor]:
        """Return the front end's output, the encoder's, and the summed penalty."""
        drawn = batch.targets.tensors
        embedded = self.backbone.embed(batch.waveforms, context, time_mask=drawn["time_mask"])
        hidden = self.backbone.encode(embedded, context, drawn["time_mask"], drawn.get("channel_mask"))
        penalty = embedded.raw.float().square().mean() * (self.penalty_weight * batch.targets.count)
        return embedded, hidden, penalty


def histogram(indices: Tensor, size: int) -> Tensor:
    """`torch.bincount`, without its wait for the device."""
    flat = indices.flatten()
    return torch.zeros(size, device=flat.device).index_add_(
        0, flat, torch.ones_like(flat, dtype=torch.float32)
    )


def perplexity(shares: np.ndarray) -> float:
    """The perplexity of the distribution along the last axis, summed over any other axes."""
    return float(np.exp(-(shares * np.log(np.maximum(shares, 1e-30))).sum(-1)).sum())


def score_codes(logits: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
    """From (targets, codebooks, codes) and (targets, codebooks): the loss, and what `code_statistics` takes.

    The loss is summed over the targets, and averaged over the codebooks.
    """
    _, count, size = logits.shape
    predicted = logits.argmax(2)
    firsts = torch.arange(0, count * size, size, device=logits.device)
    return (
        F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), reduction="sum") / count,
        (predicted == labels).sum() / count,
        *(histogram(codes + firsts, count * size).view(count, size) for codes in (labels, predicted)),
    )


def code_statistics(counts: Sequence[Tensor], targets: int) -> Statistics:
    names = ("accuracy", "label_shares", "prediction_shares")
    return {name: (total, targets) for name, total in zip(names, counts, strict=True)}


def code_metrics(means: dict[str, np.ndarray]) -> dict[str, float]:
    """Each is a mean over the codebooks."""
    count, size = means["label_shares"].shape
    return {
        "trivial_accuracy": float(means["label_shares"].max(1).mean()),
        "code_perplexity": perplexity(means["label_shares"]) / count,
        "prediction_perplexity": perplexity(means["prediction_shares"]) / count,
        "codebook_size": size,
    }


def code_collapse(metrics: dict[str, float], cause_of_one_code: str) -> str | None:
    codes = metrics["code_perplexity"]
    predictions = metrics["prediction_perplexity"]
    if codes < LEAST_PERPLEXITY:
        return f"Nearly all frames have one code (code_perplexity {codes:.2f}). {cause_of_one_code}"
    if predictions < LEAST_PERPLEXITY:
        return (
            f"The model predicts one code everywhere (prediction_perplexity {predictions:.2f}). "
            f"{CAUSE_OF_CONSTANT_PREDICTIONS}"
        )
    return None
