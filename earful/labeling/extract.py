"""`earful extract`: features, or the ids of their nearest clusters."""

import logging
from dataclasses import dataclass
from pathlib import Path

from tqdm import tqdm

from earful.audio.inspection import clips_of
from earful.audio.names import file_name, ids_of_paths
from earful.audio.reading import Clip
from earful.config.model import load_backbone
from earful.data.cuts import read_cuts
from earful.errors import UserError
from earful.inference import InferenceConfig
from earful.interop.sources import open_model
from earful.io.ownership import OwnFiles
from earful.labeling.features import Features, model_features, refuse_model_flags
from earful.labeling.units import Clusters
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
    clusters = Clusters(config.label_dir) if config.label_dir else None
    features = _features(config, clusters, inference)
    with clips_of(paths) as files:
        clips = dict(zip(ids_of_paths(paths), files, strict=True))
        if config.cuts:
            cuts = read_cuts([config.cuts])
            clips = {id: cuts.clip(row) for row, id in enumerate(cuts.ids)}
        _write(clips, features, clusters, config.out_dir)


def _write(clips: dict[str, Clip], features: Features, clusters: Clusters | None, folder: Path) -> None:
    ids = sorted(clips, key=lambda id: -clips[id].samples)  # Like lengths share a batch.
    files = OwnFiles(folder, "--out-dir")
    files.check([_CLUSTERS] if clusters else [file_name(id, "npy") for id in ids])
    ordered = map(clips.__getitem__, ids)
    progress = tqdm(ids, "Extracting", disable=None, leave=False)
    if clusters:
        labels = dict(zip(progress, clusters.units(features, ordered), strict=True))
        lines = (tab_separated(id, " ".join(map(str, labels[id].tolist()))) + "\n" for id in clips)
        files.write({_CLUSTERS: "".join(lines)})
    else:
        for id, frames in zip(progress, features.extract(ordered), strict=True):
            files.write({file_name(id, "npy"): frames.cpu().numpy()})
    kind = "cluster ids" if clusters else "features"
    logger.info("Wrote the %s of %d clips, at %d Hz, to %s.", kind, len(clips), features.rate, folder)


def _features(config: ExtractConfig, clusters: Clusters | None, inference: InferenceConfig) -> Features:
    if clusters and clusters.are_of_mfcc:
        lacking = f"the clusters of a model, and {config.label_dir} clusters MFCC"
        config.refuse(["checkpoint"], lacking)
        refuse_model_flags(inference, lacking)
        return clusters.mfcc_features()
    checkpoint = config.checkpoint
    if checkpoint is None:
        raise UserError("Name the model with --checkpoint.")
    device = join(Place(), inference.device).device
    if clusters:
        return clusters.model_features(load_backbone(open_model(checkpoint)), checkpoint, inference, device)
    return model_features(checkpoint, config.layer, inference, device)
