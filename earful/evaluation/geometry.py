"""Measures that need only audio."""

import math

import numpy as np
import torch
from sklearn.cluster import MiniBatchKMeans
from torch import Tensor

from earful.evaluation.phones import entropy

CLUSTERS = 100
_MOST_ROWS = 20_000


def effective_rank(rows: Tensor) -> float:
    """RankMe (Garrido et al., 2023): the perplexity of the singular values."""
    rows = rows[:: math.ceil(len(rows) / _MOST_ROWS)].double()
    singular = torch.linalg.eigvalsh((rows.T @ rows).cpu()).clamp(min=0).sqrt()
    return math.exp(entropy(singular.numpy()))


def cluster(frames: Tensor) -> np.ndarray:
    kmeans = MiniBatchKMeans(
        CLUSTERS,
        batch_size=2000,
        n_init=1,
        max_iter=5,
        max_no_improvement=None,
        reassignment_ratio=0,
        random_state=0,
    )
    return kmeans.fit_predict(frames.cpu().numpy())


def cluster_use(clusters: np.ndarray) -> float:
    """The perplexity of their sizes, as a share of their number."""
    return math.exp(entropy(np.bincount(clusters))) / CLUSTERS
