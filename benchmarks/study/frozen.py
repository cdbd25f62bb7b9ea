"""How much a frozen encoder's layers say about phones."""

from collections.abc import Iterator
from pathlib import Path
from threading import Lock

import numpy as np
import torch
from sklearn.cluster import MiniBatchKMeans
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from earful.audio.reading import Clip
from earful.batch import FRAME_RATE, FRAME_WINDOW, SAMPLE_RATE
from earful.build.model import BackboneSettings, load_backbone
from earful.build.run import Run
from earful.data.cuts import CutTable
from earful.data.labels import labels_in_memory
from earful.inference import Inference, InferenceConfig
from earful.interop.sources import open_model
from earful.labeling.features import mfcc_features
from earful.probing.phones import Alignments, phone_scores

_CLUSTERS = 100
_CUTS_PER_SPEAKER = 40
_PROBE_FRAMES = 30_000
_GENERATOR = Lock()  # An untrained network is drawn from torch's one generator.


class Phones:
    """Of the aligned speakers, the last scores, the one before chooses the layer, and the rest train."""

    def __init__(self, cuts: CutTable, alignments: Alignments) -> None:
        aligned = cuts.take(np.array([id in alignments for id in cuts.ids]))
        speakers = np.array(list(aligned.speakers))
        names = sorted(set(speakers))
        if len(names) < 3:
            raise SystemExit("The alignments must cover at least three speakers of the unlabelled corpus.")
        rows = [np.flatnonzero(speakers == name)[:_CUTS_PER_SPEAKER] for name in names]
        self.cuts, self.alignments = aligned.take(np.concatenate(rows)), alignments
        roles = ["train"] * (len(names) - 2) + ["dev", "test"]
        self.roles = np.repeat(roles, [len(part) for part in rows])

    def of_mfcc(self, normalize: bool) -> dict[str, float]:
        return self._score([frames[::2] for frames in mfcc_features(0, normalize).extract(self._clips())])

    def of_model(self, path: Path, untrained: bool = False) -> dict[str, float]:
        """The highest PNMI of any layer, and the probe on the layer that suits the dev speaker."""
        checkpoint = open_model(path)
        with _GENERATOR:
            torch.manual_seed(Run.of(checkpoint).loop.seed)
            backbone = (
                BackboneSettings.of(checkpoint).build().eval() if untrained else load_backbone(checkpoint)
            )
        layers = {}
        for layer in range(1, backbone.encoder.num_layers + 1):
            inference = Inference(backbone, InferenceConfig(), torch.device("cpu"), 40, layer)
            layers[layer] = self._score(list(inference.features(self._clips())))
        clustered, probed = (max(layers, key=lambda n: layers[n][name]) for name in ("pnmi", "probe_dev"))
        return layers[probed] | {
            "pnmi": layers[clustered]["pnmi"],
            "pnmi_layer": clustered,
            "probe_layer": probed,
        }

    def _clips(self) -> Iterator[Clip]:
        return map(self.cuts.clip, range(len(self.cuts)))

    def _score(self, features: list[torch.Tensor]) -> dict[str, float]:
        frames, lengths = torch.cat(features).numpy(), [len(part) for part in features]
        clusters = MiniBatchKMeans(_CLUSTERS, batch_size=10_000, n_init=3, random_state=0).fit_predict(frames)
        by_id = dict(zip(self.cuts.ids, np.split(clusters, np.cumsum(lengths)[:-1]), strict=True))
        store = labels_in_memory(by_id, {"num_clusters": _CLUSTERS, "label_rate": FRAME_RATE}, "", "")

        phones = np.concatenate(
            [self._phones(id, length) for id, length in zip(self.cuts.ids, lengths, strict=True)]
        )
        roles = np.where(phones == "", "", self.roles.repeat(lengths))
        train = np.random.default_rng(0).permutation(np.flatnonzero(roles == "train"))[:_PROBE_FRAMES]
        probe = make_pipeline(StandardScaler(), LogisticRegression(C=0.1, max_iter=300, tol=1e-3))
        probe.fit(frames[train], phones[train])
        accuracy = {
            f"probe_{role}": probe.score(frames[roles == role], phones[roles == role])
            for role in ("dev", "test")
        }
        return {"pnmi": phone_scores(store, self.alignments)["pnmi"], **accuracy}

    def _phones(self, id: str, frames: int) -> np.ndarray:
        centres = np.arange(frames) / FRAME_RATE + FRAME_WINDOW / SAMPLE_RATE / 2
        phones = np.full(frames, "", dtype=object)
        for start, end, phone in self.alignments[id]:
            phones[(start <= centres) & (centres < end)] = phone
        return phones
