"""`earful label --layer best`."""

import logging
from pathlib import Path

import torch

from earful.config.model import load_backbone
from earful.data.cuts import CutTable
from earful.errors import UserError
from earful.evaluation.phones import Alignments
from earful.evaluation.prober import Prober, probe_file_name
from earful.evaluation.sample import Sample
from earful.experiment.checkpoint import weights_identity
from earful.experiment.quality import PROBE, read_probe
from earful.inference import InferenceConfig
from earful.interop.sources import home_of, locate, open_model
from earful.io.ownership import OwnFiles
from earful.training.probing import SAMPLE_SECONDS

logger = logging.getLogger(__name__)

BEST = "best"


def parse_layer(text: str) -> int | str:
    if text.lower() != BEST and not text.lstrip("+-").isdecimal():
        raise ValueError(f"expected a whole number, or {BEST}")
    return BEST if text.lower() == BEST else int(text)


def best_layer(
    model: Path,
    cuts: CutTable,
    alignments: Alignments,
    label_dir: Path,
    inference: InferenceConfig,
    device: torch.device,
) -> int:
    """Without `alignments`, a stored probe of these weights decides. A new one is kept with the labels."""
    backbone = load_backbone(open_model(model))
    weights = weights_identity(backbone.state_dict().values())
    beside_model = home_of(locate(model)) / probe_file_name(locate(model))
    stored_probes = [] if alignments else [label_dir / PROBE, beside_model]
    for path in stored_probes:
        stored = read_probe(path)
        if stored and stored["weights"] == weights and stored.get("best_layer"):
            logger.info("The best layer is %d, by %s.", stored["best_layer"], path)
            return stored["best_layer"]
    sample = Sample.of(cuts, alignments, SAMPLE_SECONDS)
    if not sample.text_split and not sample.has_phones:
        remedy = f"Give --phones, or run `earful probe {model}` on other cuts first, or name a layer."
        raise UserError(
            " ".join(["--layer best needs transcripts or phone alignments.", *sample.notes, remedy])
        )
    files = OwnFiles(label_dir, "--label-dir")
    files.check([PROBE])
    result = Prober(sample, inference, device).report(model, backbone, label_dir / PROBE)
    files.write({PROBE: result})
    return result["best_layer"]
