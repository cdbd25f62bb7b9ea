"""The measures of a frozen encoder, and the file in which `earful probe` stores them."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from earful.io.json_lines import fits, parse_json

PROBE = "probe.json"
FORMAT_VERSION = 1
Metrics = dict[str, Any]  # Of one layer: measures by name, and MEASURE_interval.


class Measure(NamedTuple):
    title: str
    is_share: bool = True
    lower_is_better: bool = False
    digits: int = 1

    def show(self, value: float) -> str:
        return f"{value:.{self.digits}{'%' if self.is_share else 'f'}}"


MEASURES = {
    "effective_rank": Measure("Effective rank", is_share=False, digits=0),
    "rankme_t": Measure("RankMe-t", is_share=False, digits=0),
    "cluster_use": Measure("Cluster use", digits=0),
    "speaker_accuracy": Measure("Speaker accuracy"),
    "cer": Measure("CER", lower_is_better=True),
    "pnmi": Measure("PNMI", is_share=False, digits=3),
    "phone_accuracy": Measure("Phone accuracy"),
    "abx_within": Measure("ABX within", lower_is_better=True),
    "abx_across": Measure("ABX across", lower_is_better=True),
}
CHOOSING = ("cer", "phone_accuracy", "pnmi")  # What may choose a layer, the most telling first.


def merit(metrics: Mapping[str, Any], measure: str) -> float:
    """Higher is better."""
    return -metrics[measure] if MEASURES[measure].lower_is_better else metrics[measure]


def choose_layer(layers: Sequence[Metrics]) -> dict[str, Any]:
    measure = next((name for name in CHOOSING if all(name in layer for layer in layers)), None)
    best = max(layers, key=lambda layer: merit(layer, measure))["layer"] if measure else None
    return {"best_layer": best, "chosen_by": measure}


def with_margin(metrics: Metrics, measure: str) -> str:
    """The value, and half the width of its interval if it has one."""
    if metrics.get(measure) is None:
        return ""
    bounds = metrics.get(f"{measure}_interval")
    return MEASURES[measure].show(metrics[measure]) + (
        f" ±{50 * (bounds[1] - bounds[0]):.1f}" if bounds else ""
    )


def read_probe(path: Path) -> dict[str, Any] | None:
    """`None` unless it is an intact file of one model."""
    try:
        found = parse_json(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None
    if not fits(found, format_version=int, weights=str, sample=dict, layers=list, baseline=dict):
        return None
    intact = found["layers"] and all(fits(layer, layer=int) for layer in found["layers"])
    return found if intact and found["format_version"] <= FORMAT_VERSION else None
