"""k-means on a bounded sample, then labels for every cut, in shards that survive an interruption."""

import hashlib
import json
import logging
import shutil
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sklearn.cluster import MiniBatchKMeans
from torch import Tensor
from tqdm import tqdm

from earful.batch import SAMPLE_RATE
from earful.data.balance import BalanceConfig, Groups
from earful.data.cuts import CutTable
from earful.data.label_folder import UNFINISHED, write_labels
from earful.errors import UserError
from earful.io import atomic
from earful.labeling.features import Features
from earful.runtime.world import World

logger = logging.getLogger(__name__)

_FEWEST_SHARDS = 16  # Otherwise one per hour of audio. The number of ranks has no say, so it may change.


@dataclass(frozen=True)
class Clustering:
    features: Features
    folder: Path
    info: dict[str, Any]
    world: World
    balance: BalanceConfig

    @property
    def scratch(self) -> Path:
        """Named after the inputs, so that work on other inputs is never taken up."""
        inputs = hashlib.sha256(json.dumps(self.info).encode()).hexdigest()[:16]
        return self.folder / f"{UNFINISHED}{inputs}"

    def run(self, train: CutTable, cuts: CutTable, known: np.ndarray | None = None) -> None:
        """With `known` centroids, nothing is fitted."""
        world = self.world
        centroid_file = self.scratch / "centroids.npz"
        if world.is_main and not _is_whole(centroid_file):
            self.scratch.mkdir(parents=True, exist_ok=True)
            _save(centroid_file, centroids=self._fit(train) if known is None else known)
        world.sum(0)
        centroids = torch.from_numpy(np.load(centroid_file)["centroids"])
        count = min(len(cuts), max(_FEWEST_SHARDS, round(cuts.seconds / 3600)))
        shards = {
            self.scratch / f"{n}.npz": rows
            for n, rows in enumerate(np.array_split(np.arange(len(cuts)), count))
        }
        missing = world.gather([path for path in shards if world.is_main and not _is_whole(path)])[0]
        if len(missing) < count:
            logger.info("Resuming: %d of %d shards are labelled.", count - len(missing), count)
        mine = missing[world.rank :: world.size]
        for path in tqdm(
            mine, "Labelling", unit="shard", disable=None if world.is_main else True, leave=False
        ):
            labels = {row: nearest(centroids, frames) for row, frames in self._extract(cuts, shards[path])}
            ordered = [labels[row] for row in shards[path]]
            _save(path, labels=np.concatenate(ordered), ends=np.cumsum([len(part) for part in ordered]))
        world.sum(0)
        if world.is_main:
            stream = (labels for path in shards for labels in _load_shard(path))
            labelled = zip(cuts.ids, stream, strict=True)
            write_labels(self.folder, labelled, self.info, centroids.numpy(), cuts.numbers("audio_key"))
            for scratch in self.folder.glob(f"{UNFINISHED}*"):
                shutil.rmtree(scratch)

    def _fit(self, train: CutTable) -> np.ndarray:
        clusters = self.info["num_clusters"]
        source = self.info["source"]
        order = np.random.default_rng(source["seed"]).permutation(len(train))
        groups = Groups.chosen(train, self.balance)
        shares = groups.shares(self.balance)
        if shares is None:
            rows = _first(train, order, source["fit_duration"])
        else:
            seconds = min(source["fit_duration"], train.seconds)
            parts = []
            for number, wanted in enumerate(shares * seconds):  # A small group is repeated, as in training.
                own = order[groups.of_cut[order] == number]
                parts.append(_first(train, np.tile(own, 1 + int(wanted / train.take(own).seconds)), wanted))
            rows = np.concatenate(parts)
        logger.info("Fitting k-means on %s.", train.take(rows).describe())
        if len(groups) > 1:
            for number, name in enumerate(groups.names):
                logger.info("  %s: %s", name, train.take(rows[groups.of_cut[rows] == number]).describe())
        frames = torch.cat([frames.cpu() for _, frames in self._extract(train, rows)]).numpy()
        if len(frames) < clusters:
            raise UserError(
                f"--num-clusters {clusters} exceeds the {len(frames)} frames to fit on. Lower it."
            )
        kmeans = MiniBatchKMeans(
            clusters,
            batch_size=10_000,
            n_init=3,
            max_no_improvement=100,
            reassignment_ratio=0,
            compute_labels=False,
            random_state=source["seed"],
        )
        return kmeans.fit(frames).cluster_centers_

    def _extract(self, cuts: CutTable, rows: np.ndarray) -> Iterator[tuple[int, Tensor]]:
        order = rows[np.argsort(-cuts.samples[rows], kind="stable")].tolist()  # Like lengths share a batch.
        for row, frames in zip(order, self.features.extract(map(cuts.clip, order)), strict=True):
            if not frames.isfinite().all():
                raise UserError(f"The features of cut {cuts.ids[row]} are not finite. Try --precision fp32.")
            yield row, frames


def _first(cuts: CutTable, order: np.ndarray, seconds: float) -> np.ndarray:
    return order[: np.searchsorted(cuts.samples[order].cumsum(), seconds * SAMPLE_RATE) + 1]


def nearest(centroids: Tensor, frames: Tensor) -> np.ndarray:
    return torch.cdist(frames, centroids.to(frames.device)).argmin(1).cpu().numpy().astype(np.uint16)


def _save(path: Path, **arrays: Any) -> None:
    with atomic.replacing(path) as scratch, scratch.open("wb") as file:
        np.savez(file, **arrays)


def _is_whole(path: Path) -> bool:
    with suppress(FileNotFoundError, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        return archive.testzip() is None
    return False


def _load_shard(path: Path) -> list[np.ndarray]:
    with np.load(path) as shard:
        return np.split(shard["labels"], shard["ends"][:-1])
