"""Discrete units for any audio: each frame's nearest cluster, of those that `earful label` fitted."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import torch

from earful.audio.reading import Clip
from earful.data.label_folder import read_centroids, read_info
from earful.errors import UserError
from earful.inference import InferenceConfig
from earful.labeling.clustering import nearest
from earful.labeling.features import Features, backbone_features, mfcc_features
from earful.models.backbone import Backbone
from earful.runtime.world import Place


class Clusters:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._centroids = torch.from_numpy(read_centroids(folder))
        self._source = read_info(folder)["source"]
        self._normalize = self._source.get("normalize_features", False)
        self.are_of_mfcc = self._source.get("features") == "mfcc"

    def mfcc_features(self) -> Features:
        return mfcc_features(Place().readers(), self._normalize)

    def model_features(
        self, backbone: Backbone, checkpoint: Path, config: InferenceConfig, device: torch.device
    ) -> Features:
        """Those that were clustered. `checkpoint` names the backbone in messages."""
        layer = self._source["layer"]
        if layer <= backbone.encoder.num_layers:
            features = backbone_features(backbone, layer, config, device, self._normalize)
            if features.source["weights"] == self._source["weights"]:
                return features
        raise UserError(
            f"The clusters in {self._folder} were fitted on another model than {checkpoint}, or on other "
            "weights of it. Use the checkpoint that `earful label` was given."
        )

    def units(self, features: Features, clips: Iterable[Clip]) -> Iterator[np.ndarray]:
        return (nearest(self._centroids, frames) for frames in features.extract(clips))
