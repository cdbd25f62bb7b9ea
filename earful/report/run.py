"""What an experiment folder says about its run, be that finished, failed or still going."""

import json
import re
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from earful.errors import UserError
from earful.training.metrics import read_metrics

Line = dict[str, Any]
_ENTRY = re.compile(r"^\d{4}-\d\d-\d\d [\d:,]+ ([A-Z]+) ", re.M)
_SILENT_MINUTES = 60


@dataclass(frozen=True)
class Run:
    name: str
    folder: Path
    status: str
    lines: list[Line]
    messages: list[tuple[str, str]]  # (level, text) from the log of its latest start.
    scores: dict[str, dict[str, Any]]  # By the name of the decoding.

    def series(self, split: str, figure: str) -> list[tuple[int, float]]:
        lines = (line for line in self.lines if line["split"] == split)
        return [(line["update"], line[figure]) for line in lines if line.get(figure) is not None]

    def latest(self, figure: str) -> float | None:
        """From validation, if that has it."""
        points = self.series("valid", figure) or self.series("train", figure)
        return points[-1][1] if points else None

    @property
    def updates(self) -> int:
        return max((line["update"] for line in self.lines), default=0)

    def best_checkpoint(self) -> tuple[Path, str] | None:
        """A recogniser's loss rises again while its WER still falls, so it is judged by that."""
        figure = "wer" if self.series("valid", "wer") else "loss"
        valid = [line for line in self.lines if line["split"] == "valid" and line.get(figure) is not None]
        for line in sorted(valid, key=lambda line: (line[figure], -line["update"])):
            if path := next(filter(Path.exists, self._files_of(line)), None):
                value = f"WER {line['wer']:.1%}" if figure == "wer" else f"loss {line['loss']:.3f}"
                return path, f"validation {value} at update {line['update']:,}"
        return (self.folder / "last.pt", "not validated yet") if (self.folder / "last.pt").exists() else None

    def _files_of(self, line: Line) -> list[Path]:
        """The names that may hold the weights of this validation."""
        update, names = line["update"], [f"checkpoint-{line['update']}.pt"]
        if min(self.series("valid", "loss"), key=lambda point: point[1], default=(None,))[0] == update:
            names.insert(0, "best-valid-loss.pt")
        if update == max(other["update"] for other in self.lines if other["epoch"] == line["epoch"]):
            names.append(f"epoch-{line['epoch']}.pt")
        if update == self.updates and self.status == "finished":
            names.append("last.pt")
        return [self.folder / name for name in names]


def find_runs(folders: list[Path]) -> list[Run]:
    """A folder that is no run stands for the runs in it."""
    found: list[Path] = []
    for folder in folders:
        runs = [folder] if _is_run(folder) else sorted(filter(_is_run, folder.glob("*/")))
        if not runs:
            raise UserError(f"{folder} holds no run: there is no metrics.jsonl in it. Check the path.")
        found += [run for run in runs if run.resolve() not in map(Path.resolve, found)]
    names = [folder.resolve().name for folder in found]
    return [
        _read(name if names.count(name) == 1 else str(folder), folder)
        for name, folder in zip(names, found, strict=True)
    ]


def _is_run(folder: Path) -> bool:
    return (folder / "metrics.jsonl").is_file() or (folder / "status").is_file()


def _read(name: str, folder: Path) -> Run:
    status = (folder / "status").read_text().strip() if (folder / "status").is_file() else "unknown"
    log = max(folder.glob("log/log-*"), default=None)
    if (
        status == "running"
        and log
        and (minutes := (time.time() - log.stat().st_mtime) / 60) > _SILENT_MINUTES
    ):
        status = f"silent for {minutes / 60:,.1f} h"
    _, *parts = _ENTRY.split(log.read_text(encoding="utf-8", errors="replace") if log else "")
    messages = [(level, text.strip()) for level, text in zip(parts[::2], parts[1::2], strict=True)]
    scores = {
        path.parent.name: json.loads(path.read_text()) for path in sorted(folder.glob("decode/*/scores.json"))
    }
    return Run(name, folder, status, read_metrics(folder / "metrics.jsonl"), messages, scores)
