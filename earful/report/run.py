"""What an experiment folder says about its run, be that finished, failed or still going."""

import logging
import os
import re
import time
from dataclasses import dataclass
from functools import cached_property
from operator import itemgetter
from pathlib import Path
from typing import Any

from earful.errors import UserError
from earful.experiment.folder import BEST, BEST_PROBE, LAST, LOCK, METRICS, STATUS
from earful.experiment.history import History
from earful.experiment.metrics import read_metrics
from earful.experiment.quality import PROBE, Metrics, choose_layer, read_probe
from earful.experiment.scores import SCORES, caveats, read_scores
from earful.experiment.status import read_status
from earful.io import locks
from earful.report.events import read_events

logger = logging.getLogger(__name__)

ELSEWHERE = "trained elsewhere"  # In place of a status.


@dataclass(frozen=True)
class Run(History):
    name: str
    folder: Path
    scores: dict[str, dict[str, Any]]  # By the name of the decoding.

    @cached_property
    def layers(self) -> list[Metrics]:
        """From `earful probe`, or else from the latest probe in training."""
        if self.probe:
            return self.probe["layers"]
        found: dict[int, Metrics] = {}
        for name, value in self.latest_line("probe").items():
            if parts := re.fullmatch(r"layer_(\d+)/(\w+)", name):
                found.setdefault(int(parts[1]), {"layer": int(parts[1])})[parts[2]] = value
        return list(found.values())

    @property
    def best_layer(self) -> Metrics | None:
        best = choose_layer(self.layers)["best_layer"] if self.layers else None
        return next((metrics for metrics in self.layers if metrics["layer"] == best), None)

    def caveats(self, decoding: str) -> list[str]:
        """What must be said beside that WER."""
        update = self.scores[decoding].get("update")
        if self.status == ELSEWHERE:
            return caveats(self.scores[decoding])
        if not isinstance(update, int):
            return ["its update was not recorded", *caveats(self.scores[decoding])]
        found = caveats(self.scores[decoding])
        if update != self.updates:
            found.insert(0, f"it is of update {update:,}, and the run is at {self.updates:,}")
        return found

    def best_checkpoint(self) -> tuple[Path, str] | None:
        """A recogniser's loss rises again while its WER still falls, so it is judged by that."""
        if self.has_teacher:
            reasons = {BEST_PROBE: "by its probe", LAST: "the latest: with a teacher, the loss does not tell"}
            found = ((self.folder / name, reason) for name, reason in reasons.items())
            return next(((path, reason) for path, reason in found if path.exists()), None)
        metric = "wer" if self.series("valid", "wer") else "loss"
        valid = [line for line in self.lines if line["split"] == "valid" and line.get(metric) is not None]
        lowest = min(self.series("valid", "loss"), key=lambda point: point[1], default=(None,))[0]
        epoch_ends = {line["epoch"]: line["update"] for line in sorted(self.lines, key=itemgetter("update"))}
        for line in sorted(valid, key=lambda line: (line[metric], -line["update"])):
            update = line["update"]
            holders = {
                BEST: update == lowest,
                f"checkpoint-{update}.pt": True,
                f"epoch-{line['epoch']}.pt": update == epoch_ends[line["epoch"]],
                LAST: update == self.updates and self.has_ended,
            }
            paths = (self.folder / name for name, may_hold in holders.items() if may_hold)
            path = next(filter(Path.exists, paths), None)
            if path:
                value = f"WER {line['wer']:.1%}" if metric == "wer" else f"loss {line['loss']:.3f}"
                return path, f"validation {value} at update {line['update']:,}"
        return (self.folder / LAST, "not validated yet") if (self.folder / LAST).exists() else None


def find_runs(folders: list[Path]) -> list[Run]:
    """A folder that is no run stands for the runs in it."""
    found: list[Path] = []
    for folder in folders:
        runs = [] if _was_trained(folder) else sorted(filter(is_run, folder.glob("*/")))
        if not runs and is_run(folder):
            runs = [folder]
        if not runs:
            raise UserError(
                f"{folder} holds no run and no manifests: it has no metrics.jsonl, and no *cuts*.jsonl.gz."
            )
        found += [run for run in runs if run.resolve() not in map(Path.resolve, found)]
    names = [folder.resolve().name for folder in found]
    root = os.path.commonpath([folder.resolve() for folder in found])
    return [
        _read(name if names.count(name) == 1 else os.path.relpath(folder.resolve(), root), folder)
        for name, folder in zip(names, found, strict=True)
    ]


def is_run(folder: Path) -> bool:
    """A model that was trained elsewhere counts too, if it was measured here."""
    return _was_trained(folder) or (folder / PROBE).is_file() or any(folder.glob(f"decode/*/{SCORES}"))


def _was_trained(folder: Path) -> bool:
    return (folder / METRICS).is_file() or (folder / STATUS).is_file()


def _status(folder: Path) -> str:
    """A process that is killed, or hangs, leaves `running` in the file."""
    status = read_status(folder) if _was_trained(folder) else ELSEWHERE
    if status != "running":
        return status
    if locks.is_free(folder / LOCK):
        return "probably killed"
    logs = sorted(folder.glob("log/log-*"))
    hours = (time.time() - logs[-1].stat().st_mtime) / 3600 if logs else 0
    return f"silent for {hours:,.1f} h" if hours > 1 else status


def _read(name: str, folder: Path) -> Run:
    scores = {}
    for path in sorted(folder.glob(f"decode/*/{SCORES}")):
        if found := read_scores(path):
            scores[path.parent.name] = found
        else:
            logger.warning("%s is damaged, and is left out. Run its `earful decode` again.", path)
    probe = read_probe(folder / PROBE)
    if probe is None and (folder / PROBE).exists():
        logger.warning("%s is damaged, or not of this run alone, and is left out.", folder / PROBE)
    return Run(
        name,
        folder,
        scores,
        status=_status(folder),
        lines=read_metrics(folder / METRICS),
        events=read_events(folder),
        probe=probe,
    )
