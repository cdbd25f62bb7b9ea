"""`earful probe`: measures of each layer of frozen models."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from earful.config.model import BackboneSettings, load_backbone
from earful.errors import UserError
from earful.evaluation.prober import Prober, probe_file_name
from earful.evaluation.sample import Sample
from earful.experiment.checkpoint import Checkpoint
from earful.experiment.quality import (
    FORMAT_VERSION,
    PROBE,
)
from earful.inference import InferenceConfig
from earful.interop.sources import home_of, locate, open_model
from earful.io.ownership import OwnFiles
from earful.models.backbone import Backbone
from earful.runtime.world import Place, join
from earful.settings import Settings, setting
from earful.training.probing import SAMPLE_SECONDS
from earful.training.trainer import LoopConfig

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ProbeConfig(Settings):
    """Probing"""

    cuts: tuple[Path, ...] = setting((), "the manifests that the sample is taken from", repeatable=True)
    phones: Path | None = setting(None, "phone alignments (CTM) of some of those cuts")
    probe_duration: float = setting(
        SAMPLE_SECONDS, "seconds of audio in the sample, which bound time and memory", above=0
    )
    untrained: bool = setting(False, "probe each model's architecture with random weights")
    out: Path | None = setting(None, f"the JSON file to write; none: {PROBE} beside each model")


def probe(models: Sequence[Path], config: ProbeConfig, inference: InferenceConfig) -> None:
    if not config.cuts:
        raise UserError("Name the manifest to probe on with --cuts.")
    sample = Sample.read(config.cuts, config.phones, config.probe_duration)
    outs = [
        config.out or home_of(path) / probe_file_name(path, config.untrained) for path in map(locate, models)
    ]
    for model, out in zip(models, outs, strict=True):
        open_model(locate(model), verify=False)  # Also of a bad run: this is how one finds what is wrong.
        OwnFiles(out.parent, "--out").check([out.name])
    for note in sample.notes:
        logger.warning("%s", note)
    prober = Prober(sample, inference, join(Place(), inference.device).device)
    results = []
    for model, out in zip(models, outs, strict=True):
        checkpoint = open_model(locate(model))
        backbone = _untrained_like(checkpoint) if config.untrained else load_backbone(checkpoint)
        updates = 0 if config.untrained else checkpoint.get("progress", {}).get("updates")
        results.append(prober.report(model, backbone, out) | {"updates": updates})
        content = results[-1]
        if config.out and len(models) > 1:
            content = {"format_version": FORMAT_VERSION, "models": results}
        OwnFiles(out.parent, "--out").write({out.name: content})
    logger.info("Wrote %s.", ", ".join(map(str, dict.fromkeys(outs))))


def _untrained_like(checkpoint: Checkpoint) -> Backbone:
    torch.manual_seed(LoopConfig.seed)
    return BackboneSettings.of(checkpoint).build().eval()
