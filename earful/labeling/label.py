"""`earful label`: fit k-means on a bounded sample, then label every cut as a stream."""

import hashlib
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sklearn.cluster import MiniBatchKMeans
from tqdm import tqdm

from earful import atomic
from earful.batch import SAMPLE_RATE
from earful.config import Settings, Values, setting
from earful.data.audio import UnreadableAudio
from earful.data.cuts import CutTable, find_manifests, read_cuts
from earful.data.labels import MOST_CLUSTERS, read_labels, write_labels
from earful.errors import UserError
from earful.labeling.features import Features, mfcc_features
from earful.labeling.phones import phone_scores, read_ctm
from earful.prefetch import prefetch

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class LabelConfig(Settings):
    """Labels"""

    manifest_dir: Path = setting(Path("data/manifests"), "every *_cuts_* manifest here is labelled")
    label_dir: Path = setting(Path("data/labels"), "where the labels go")
    num_clusters: int = setting(100, "k of k-means", at_least=2, at_most=MOST_CLUSTERS)
    fit_duration: float = setting(3600.0, "seconds of training audio that k-means is fitted on", above=0)
    phones: Path | None = setting(None, "phone alignments (CTM) to report PNMI and purity against")
    seed: int = setting(42, "for the sample and for k-means", at_least=0, below=2**32)
    num_workers: int = setting(2, "threads that decode audio and compute features", at_least=0)


def label(given: Values) -> None:
    """Flags that were not typed keep the values of the labels that are there, which a run may depend on."""
    try:
        earlier = read_labels(LabelConfig.from_values(given).label_dir).info
        given = {"num_clusters": earlier["num_clusters"], **earlier["source"], **given}
    except UserError:
        pass
    _label(LabelConfig.from_values(given))


def _label(config: LabelConfig) -> None:
    manifests = find_manifests(config.manifest_dir)
    if not manifests:
        raise UserError(
            f"{config.manifest_dir} has no *_cuts_*.jsonl.gz manifest. Run `earful prepare` first."
        )
    cuts = read_cuts(manifests)
    alignments = read_ctm(config.phones) if config.phones else None
    if alignments is not None and alignments.keys().isdisjoint(cuts.ids):
        raise UserError(f"No id in {config.phones} is that of a cut, such as {cuts.ids[0]}. Check the file.")
    train = read_cuts(find_manifests(config.manifest_dir, "train") or manifests)
    features = mfcc_features()
    source = features.source | {
        "cuts": cuts.identity(),
        "audio": _audio_fingerprint(cuts),
        "fitted_on": train.identity(),
        "fit_duration": config.fit_duration,
        "seed": config.seed,
    }
    info = {"num_clusters": config.num_clusters, "label_rate": features.rate, "source": source}
    if _already_labelled(config.label_dir, info):
        logger.info("The labels in %s are up to date.", config.label_dir)
    else:
        centroids = _fit(train, features, config)
        stream = _features_of(cuts, features, config.num_workers, "Labelling")
        write_labels(
            config.label_dir, zip(cuts.ids, (_nearest(centroids, x) for x in stream), strict=True), info
        )
        logger.info(
            "%s: %d clusters at %d Hz, for %s.",
            config.label_dir,
            len(centroids),
            features.rate,
            cuts.describe(),
        )
    if alignments is not None:
        store = read_labels(config.label_dir)
        scores = phone_scores(store, alignments)
        atomic.write_json(config.label_dir / "info.json", store.info | scores)
        logger.info(
            "PNMI %(pnmi).3f and phone purity %(phone_purity).3f, on %(aligned_cuts)d aligned cuts.", scores
        )


def _audio_fingerprint(cuts: CutTable) -> str:
    digest = hashlib.sha256()
    for path in map(Path, cuts.paths):
        status = path.stat() if path.exists() else None
        digest.update(ascii(status and (status.st_size, status.st_mtime_ns)).encode())
    return digest.hexdigest()[:16]


def _already_labelled(folder: Path, info: dict[str, Any]) -> bool:
    try:
        return info.items() <= read_labels(folder).info.items()
    except UserError:
        return False


def _fit(train: CutTable, features: Features, config: LabelConfig) -> torch.Tensor:
    order = np.random.default_rng(config.seed).permutation(len(train))
    enough = np.searchsorted(train.samples[order].cumsum(), config.fit_duration * SAMPLE_RATE) + 1
    sample = train.take(order[:enough])
    logger.info("Fitting k-means on %s.", sample.describe())
    frames = np.concatenate(list(_features_of(sample, features, config.num_workers, "Sampling")))
    if len(frames) < config.num_clusters:
        raise UserError(
            f"--num-clusters {config.num_clusters} exceeds the {len(frames)} frames to fit on. Lower it."
        )
    kmeans = MiniBatchKMeans(
        config.num_clusters,
        batch_size=10_000,
        n_init=3,
        max_no_improvement=100,
        reassignment_ratio=0,
        compute_labels=False,
        random_state=config.seed,
    )
    return torch.from_numpy(kmeans.fit(frames).cluster_centers_)


def _nearest(centroids: torch.Tensor, frames: np.ndarray) -> np.ndarray:
    return torch.cdist(torch.from_numpy(frames), centroids).argmin(1).numpy()


def _features_of(cuts: CutTable, features: Features, workers: int, activity: str) -> Iterator[np.ndarray]:
    def extract(row: int) -> np.ndarray:
        try:
            return features.extract(cuts.audio(row))
        except UnreadableAudio as error:
            raise UserError(f"Cannot read {cuts.paths[row]}: {error}. Run `earful prepare` again.") from error

    results = prefetch(extract, range(len(cuts)), workers)
    yield from tqdm(results, activity, len(cuts), unit="cut", disable=None, leave=False)
