"""`earful extract`: features, or the ids of their nearest clusters."""

import logging
from dataclasses import dataclass
from pathlib import Path

import torch
from tqdm import tqdm

from earful.audio.inspection import clips_of
from earful.audio.names import file_name, ids_of_paths
from earful.audio.reading import Clip
from earful.data.cuts import read_cuts
from earful.data.label_folder import read_centroids, read_info
from earful.errors import UserError
from earful.inference import InferenceConfig
from earful.io.ownership import OwnFiles
from earful.labeling.clustering import nearest
from earful.labeling.features import Features, mfcc_features, model_features, refuse_model_flags
from earful.runtime.world import Place, join
from earful.settings import Settings, setting
from earful.text.tsv import tab_separated

logger = logging.getLogger(__name__)

_CLUSTERS = "clusters.txt"


@dataclass(frozen=True)
class ExtractConfig(Settings):
    """What to extract"""

    cuts: Path | None = setting(None, "a manifest, in place of AUDIO")
    checkpoint: Path | None = setting(None, "the model; the clusters of MFCC need none")
    layer: int | None = setting(
        None,
        "layer or Zipformer stack, from 1; none: the encoder's output",
        at_least=1,
        needs=("--label-dir left out, which states its layer", lambda settings: not settings.label_dir),
    )
    label_dir: Path | None = setting(None, "write the ids of these labels' clusters, in place of features")
    out_dir: Path | None = setting(None, "where ID.npy or clusters.txt go")


def extract(paths: list[str], config: ExtractConfig, inference: InferenceConfig) -> None:
    if config.out_dir is None:
        raise UserError("Name the folder to write to with --out-dir.")
    if bool(paths) == bool(config.cuts):
        raise UserError("Name either audio files or a manifest, with --cuts.")
    centroids = torch.from_numpy(read_centroids(config.label_dir)) if config.label_dir else None
    features = _features(config, inference)
    with clips_of(paths) as files:
        clips = dict(zip(ids_of_paths(paths), files, strict=True))
        if config.cuts:
            cuts = read_cuts([config.cuts])
            clips = {id: cuts.clip(row) for row, id in enumerate(cuts.ids)}
        _write(clips, features, centroids, config.out_dir)


def _write(clips: dict[str, Clip], features: Features, centroids: torch.Tensor | None, folder: Path) -> None:
    ids = sorted(clips, key=lambda id: -clips[id].samples)  # Like lengths share a batch.
    files = OwnFiles(folder, "--out-dir")
    files.check([file_name(id, "npy") for id in ids] if centroids is None else [_CLUSTERS])
    stream = tqdm(
        features.extract(map(clips.__getitem__, ids)), "Extracting", len(ids), disable=None, leave=False
    )
    if centroids is None:
        for id, frames in zip(ids, stream, strict=True):
            files.write({file_name(id, "npy"): frames.cpu().numpy()})
    else:
        labels = {id: nearest(centroids, frames) for id, frames in zip(ids, stream, strict=True)}
        lines = (tab_separated(id, " ".join(map(str, labels[id].tolist()))) + "\n" for id in clips)
        files.write({_CLUSTERS: "".join(lines)})
    kind = "features" if centroids is None else "cluster ids"
    logger.info("Wrote the %s of %d clips, at %d Hz, to %s.", kind, len(clips), features.rate, folder)


def _features(config: ExtractConfig, inference: InferenceConfig) -> Features:
    source = read_info(config.label_dir)["source"] if config.label_dir else {}
    normalize = source.get("normalize_features", False)
    if source.get("features") == "mfcc":
        lacking = f"the clusters of a model, and {config.label_dir} clusters MFCC"
        config.refuse(["checkpoint"], lacking)
        refuse_model_flags(inference, lacking)
        return mfcc_features(Place().readers(), normalize)
    if config.checkpoint is None:
        raise UserError("Name the model with --checkpoint.")
    layer = source.get("layer", config.layer)
    features = model_features(
        config.checkpoint, layer, inference, join(Place(), inference.device).device, normalize
    )
    if source and source["weights"] != features.source["weights"]:
        raise UserError(
            f"The clusters in {config.label_dir} were fitted on another model than {config.checkpoint}. Name "
            "that one with --checkpoint."
        )
    return features
