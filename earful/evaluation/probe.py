"""`earful probe`: what each layer of a frozen model knows."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from earful.config.model import BackboneSettings, load_backbone
from earful.errors import UserError
from earful.evaluation.features import filter_banks, layers_of_cuts
from earful.evaluation.measures import measure
from earful.evaluation.sample import Sample
from earful.experiment.checkpoint import Checkpoint, weights_identity
from earful.experiment.folder import LAST
from earful.experiment.portable import without_folders
from earful.experiment.quality import (
    FORMAT_VERSION,
    MEASURES,
    PROBE,
    Metrics,
    choose_layer,
    merit,
    read_probe,
    with_margin,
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

_WIDEST_RATE = "100.0% ±10.0"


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


@dataclass
class Prober:
    sample: Sample
    inference: InferenceConfig
    device: torch.device

    @cached_property
    def baseline(self) -> Metrics:
        return measure(self.sample, filter_banks(self.sample), self.device)

    def layers(self, backbone: Backbone) -> Iterator[Metrics]:
        cuts = layers_of_cuts(backbone, self.sample, self.inference, self.device)
        by_layer = list(
            zip(*tqdm(cuts, "Listening", len(self.sample.cuts), disable=None, leave=False), strict=True)
        )
        for number, features in enumerate(tqdm(by_layer, "Measuring", disable=None, leave=False), 1):
            yield {"layer": number} | measure(self.sample, features, self.device)

    def report(self, model: Path, backbone: Backbone, earlier: Path) -> dict[str, Any]:
        """Print the table as it fills. If `earlier` is of these weights and cuts, its figures stand."""
        about = {"weights": weights_identity(backbone.state_dict().values()), "sample": self.sample.summary}
        stored = read_probe(earlier) or {}
        known = about.items() <= stored.items() if stored else False
        logger.info("%s, on %s%s:", model, self.sample.describe(), f", as in {earlier}" * known)
        baseline, layers, names = stored["baseline"] if known else self.baseline, list[Metrics](), list[str]()
        for metrics in stored["layers"] if known else self.layers(backbone):
            if not layers:
                names = [name for name in MEASURES if name in metrics | baseline]
                _print_row("Layer", {name: MEASURES[name].title for name in names})
                _print_row("fbank", {name: with_margin(baseline, name) for name in names})
            _print_row(metrics["layer"], {name: with_margin(metrics, name) for name in names})
            layers.append(metrics)
        result = {
            "format_version": FORMAT_VERSION,
            "model": without_folders(model),
            **about,
            **choose_layer(layers),
        }
        result |= {"layers": layers, "baseline": baseline, "notes": self.sample.notes}
        _conclude(result)
        return result


def probe(models: Sequence[Path], config: ProbeConfig, inference: InferenceConfig) -> None:
    if not config.cuts:
        raise UserError("Name the manifest to probe on with --cuts.")
    sample = Sample.read(config.cuts, config.phones, config.probe_duration)
    outs = [config.out or usual_file(model, config.untrained) for model in models]
    for model, out in zip(models, outs, strict=True):
        open_model(locate(model), verify=False)  # Also of a bad run: this is how one finds what is wrong.
        OwnFiles(out.parent, "--out").check([out.name])
    for note in sample.notes:
        logger.warning("%s", note)
    prober, results = Prober(sample, inference, join(Place(), inference.device).device), []
    for model, out in zip(models, outs, strict=True):
        checkpoint = open_model(locate(model))
        backbone = untrained_like(checkpoint) if config.untrained else load_backbone(checkpoint)
        updates = 0 if config.untrained else checkpoint.get("progress", {}).get("updates")
        results.append(prober.report(model, backbone, out) | {"updates": updates})
        together = {"format_version": FORMAT_VERSION, "models": results}
        OwnFiles(out.parent, "--out").write(
            {out.name: together if config.out and len(models) > 1 else results[-1]}
        )
    logger.info("Wrote %s.", ", ".join(map(str, dict.fromkeys(outs))))


def usual_file(model: Path, untrained: bool = False) -> Path:
    model = locate(model)
    parts = [model.stem] * (model.is_file() and model.name != LAST) + ["untrained"] * untrained
    return home_of(model) / "-".join([*parts, PROBE])


def untrained_like(checkpoint: Checkpoint) -> Backbone:
    torch.manual_seed(LoopConfig.seed)
    return BackboneSettings.of(checkpoint).build().eval()


def _print_row(label: object, cells: dict[str, str]) -> None:
    padded = (
        cell.rjust(max(len(MEASURES[name].title), len(_WIDEST_RATE) if MEASURES[name].is_share else 0))
        for name, cell in cells.items()
    )
    logger.info("  %s", "  ".join([f"{label:<5}", *padded]))


def _conclude(result: dict[str, Any]) -> None:
    if not (name := result["chosen_by"]):
        logger.info("No layer is chosen: that takes transcripts or phone alignments.")
        return
    best, title = result["layers"][result["best_layer"] - 1], MEASURES[name].title
    logger.info("The best layer is %d. %s: %s.", best["layer"], title, with_margin(best, name))
    if merit(best, name) <= merit(result["baseline"], name):
        logger.info("That is no better than filter banks.")
