"""HuBERT (Hsu et al., 2021) and WavLM (Chen et al., 2022): predict each masked frame's cluster label."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from earful.batch import Batch, Examples, Loss, Needs, Statistics, Targets
from earful.errors import UserError
from earful.layers.graph import one_graph
from earful.layers.padding import gather_frames
from earful.layers.precision import without_autocast
from earful.models.backbone import Backbone
from earful.objective import LabelledConfig
from earful.objectives.masked_prediction import (
    CAUSE_OF_CONSTANT_PREDICTIONS,
    LEAST_PERPLEXITY,
    MaskedPrediction,
    MaskedPredictionConfig,
    histogram,
    perplexity,
)
from earful.objectives.masking import positions
from earful.progress import ForwardContext, Progress
from earful.settings import setting


@dataclass(frozen=True)
class HubertConfig(LabelledConfig, MaskedPredictionConfig):
    """HuBERT"""

    hubert_head: str = setting(
        "cosine",
        "cosine: similarity to label embeddings, as published; linear: icefall's variant",
        choices=("cosine", "linear"),
        architecture=True,
    )
    final_dim: int = setting(
        256,
        "width of the label embeddings",
        at_least=1,
        architecture=True,
        needs=("--hubert-head cosine", lambda config: config.hubert_head == "cosine"),
    )
    pred_masked_weight: float = setting(1.0, "weight of the loss on masked frames", at_least=0)
    pred_nomask_weight: float = setting(0.0, "weight of the loss on unmasked frames", at_least=0)

    def check(self) -> None:
        if not self.pred_masked_weight and not self.pred_nomask_weight:
            raise UserError("--pred-masked-weight and --pred-nomask-weight are both 0. Raise one of them.")


class CosineHead(nn.Module):
    def __init__(self, width: int, final_dim: int, num_classes: int) -> None:
        super().__init__()
        self.projection = nn.Linear(width, final_dim)
        self.embeddings = nn.Parameter(torch.rand(num_classes, final_dim))

    def forward(self, hidden: Tensor) -> Tensor:
        projected = self.projection(hidden).float()
        with without_autocast(hidden.device):
            return F.normalize(projected, dim=-1) @ F.normalize(self.embeddings, dim=-1).T


class Hubert(MaskedPrediction):
    needs = Needs(labels=True)
    tags = ("hubert",)

    def __init__(self, config: HubertConfig, backbone: Backbone) -> None:
        super().__init__(config, backbone)
        assert config.num_classes is not None, "set from the labels before the model is built"
        self.config = config
        self.num_classes = config.num_classes
        width = backbone.encoder.output_dim
        self.head = (
            CosineHead(width, config.final_dim, config.num_classes)
            if config.hubert_head == "cosine"
            else nn.Linear(width, config.num_classes)
        )

    def draw_targets(self, examples: Examples, rng: np.random.Generator) -> Targets:
        drawn = self.masker(examples, rng)
        time_mask = drawn["time_mask"].numpy()
        labels = np.stack(examples.labels)[:, :: self.backbone.frontend.stride]
        drawn["labels"] = torch.from_numpy(labels[:, : time_mask.shape[1]].astype(np.int64))
        if self.config.pred_nomask_weight:
            drawn["unmasked"] = positions(~time_mask)
        return Targets(drawn, drawn["masked"].numel())

    def forward(self, batch: Batch, context: ForwardContext) -> Loss:
        drawn, count = batch.targets.tensors, batch.targets.count
        _, hidden, penalty = self.masked_pass(batch, context)
        loss, correct, labels, predictions = self._predict(hidden, drawn["labels"], drawn["masked"])
        total = self.config.pred_masked_weight * loss + penalty
        statistics: Statistics = {
            "accuracy": (correct, count),
            "loss_masked": (loss, count),
            "loss_feature_penalty": (penalty, count),
            "label_shares": (labels, count),
            "prediction_shares": (predictions, count),
        }
        if "unmasked" in drawn:
            loss, correct, _, _ = self._predict(hidden, drawn["labels"], drawn["unmasked"])
            total = total + self.config.pred_nomask_weight * loss
            statistics["loss_unmasked"] = (loss, drawn["unmasked"].numel())
            statistics["accuracy_unmasked"] = (correct, drawn["unmasked"].numel())
        return Loss(total, statistics)

    @one_graph()
    def _predict(self, hidden: Tensor, labels: Tensor, frames: Tensor) -> tuple[Tensor, ...]:
        """At `frames`: the summed loss, the right answers, and histograms of labels and predictions."""
        logits = self.head(gather_frames(hidden, frames)).flatten(0, 1).float() / self.config.logit_temp
        labels = labels.gather(1, frames).flatten()
        predicted = logits.argmax(1)
        return (
            F.cross_entropy(logits, labels, reduction="sum"),
            (predicted == labels).sum(),
            histogram(labels, self.num_classes),
            histogram(predicted, self.num_classes),
        )

    def metrics(self, means: dict[str, np.ndarray], progress: Progress) -> dict[str, float]:
        return super().metrics(means, progress) | {
            "trivial_accuracy": float(means["label_shares"].max()),
            "prediction_perplexity": perplexity(means["prediction_shares"]),
        }

    def collapse(self, metrics: dict[str, float]) -> str | None:
        spread = metrics["prediction_perplexity"]
        if spread >= LEAST_PERPLEXITY:
            return None
        cause = (
            "Nearly all frames have one label: check the audio, and run `earful label` again."
            if metrics["trivial_accuracy"] > 0.9
            else CAUSE_OF_CONSTANT_PREDICTIONS
        )
        return f"The model predicts one label everywhere (prediction_perplexity {spread:.2f}). {cause}"


@dataclass(frozen=True)
class WavLmConfig(HubertConfig):
    """HuBERT"""


class WavLm(Hubert):
    """HuBERT with a gated position bias, on audio that others talk over.

    The encoder has the bias and the data workers do the mixing, so any objective can use either.
    """
