"""Measuring every layer of a frozen model, and printing the table."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from earful.evaluation.measures import filter_banks, layers_of_cuts, measure
from earful.evaluation.sample import Sample
from earful.experiment.checkpoint import weights_identity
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
from earful.models.backbone import Backbone

logger = logging.getLogger(__name__)

_WIDEST_RATE = "100.0% ±10.0"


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
        progress = tqdm(cuts, "Extracting", len(self.sample.cuts), disable=None, leave=False)
        by_layer = list(zip(*progress, strict=True))
        for number, features in enumerate(tqdm(by_layer, "Measuring", disable=None, leave=False), 1):
            yield {"layer": number} | measure(self.sample, features, self.device, backbone.frontend.stride)

    def report(self, model: Path, backbone: Backbone, earlier: Path) -> dict[str, Any]:
        """Print the table as it fills. If `earlier` is of these weights and cuts, nothing is measured."""
        about = {"weights": weights_identity(backbone.state_dict().values()), "sample": self.sample.summary}
        stored = read_probe(earlier)
        if stored and about.items() <= stored.items():
            logger.info("%s, on %s, as in %s:", model, self.sample.describe(), earlier)
            baseline = stored["baseline"]
            layers = _print_table(baseline, stored["layers"])
        else:
            logger.info("%s, on %s:", model, self.sample.describe())
            baseline = self.baseline
            layers = _print_table(baseline, self.layers(backbone))
        result = {
            "format_version": FORMAT_VERSION,
            "model": without_folders(model),
            **about,
            **choose_layer(layers),
            "layers": layers,
            "baseline": baseline,
            "notes": self.sample.notes,
        }
        _print_best_layer(result)
        return result


def probe_file_name(model: Path, untrained: bool = False) -> str:
    """Several checkpoints of one folder each get a file of their own."""
    name = f"untrained-{PROBE}" if untrained else PROBE
    return f"{model.stem}-{name}" if model.is_file() and model.name != LAST else name


def _print_table(baseline: Metrics, layers: Iterable[Metrics]) -> list[Metrics]:
    """Each row appears as soon as its layer is measured. Returns the layers."""
    printed: list[Metrics] = []
    for metrics in layers:
        if not printed:
            names = [name for name in MEASURES if name in metrics | baseline]
            _print_row("Layer", {name: MEASURES[name].title for name in names})
            _print_row("fbank", {name: with_margin(baseline, name) for name in names})
        _print_row(metrics["layer"], {name: with_margin(metrics, name) for name in names})
        printed.append(metrics)
    return printed


def _print_row(label: object, cells: dict[str, str]) -> None:
    padded = (
        cell.rjust(max(len(MEASURES[name].title), len(_WIDEST_RATE) if MEASURES[name].is_share else 0))
        for name, cell in cells.items()
    )
    logger.info("  %s", "  ".join([f"{label:<5}", *padded]))


def _print_best_layer(result: dict[str, Any]) -> None:
    name = result["chosen_by"]
    if not name:
        logger.info("No layer is chosen: that takes transcripts or phone alignments.")
        return
    best = result["layers"][result["best_layer"] - 1]
    logger.info("The best layer is %d. %s: %s.", best["layer"], MEASURES[name].title, with_margin(best, name))
    if merit(best, name) <= merit(result["baseline"], name):
        logger.info("That is no better than filter banks.")
