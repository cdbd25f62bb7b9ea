"""Predicting a code from each of several codebooks: the loss and figures that BEST-RQ and DinoSR share."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from earful.batch import Statistics
from earful.objectives.masked_prediction import LEAST_PERPLEXITY, ONE_GUESS, histogram, perplexity


def score_codes(logits: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
    """From (targets, codebooks, codes) and (targets, codebooks): the loss, and what `code_statistics` takes.

    The loss is summed over the targets, and averaged over the codebooks.
    """
    _, count, size = logits.shape
    predicted, firsts = logits.argmax(2), torch.arange(0, count * size, size, device=logits.device)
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
    if (spread := metrics["code_perplexity"]) < LEAST_PERPLEXITY:
        return f"Nearly all frames have one code (code_perplexity {spread:.2f}). {cause_of_one_code}"
    if (spread := metrics["prediction_perplexity"]) < LEAST_PERPLEXITY:
        return f"The model predicts one code everywhere (prediction_perplexity {spread:.2f}). {ONE_GUESS}"
    return None
