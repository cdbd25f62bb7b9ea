"""metrics.jsonl, and the same figures in TensorBoard."""

import json
import math
from pathlib import Path

from earful.experiment.board import Board
from earful.io import atomic
from earful.io.json_lines import Line, append_line, fits, read_lines
from earful.progress import Progress

_GROUP = "group/"


def read_metrics(path: Path) -> list[Line]:
    """Lines that are damaged, or that someone else added, are passed over."""
    return [
        line
        for line in read_lines(path)
        if fits(line, split=str, update=int, epoch=int)
        and all(isinstance(value, int | float | None) for name, value in line.items() if name != "split")
    ]


def of_group(group: str, metrics: dict[str, float]) -> dict[str, float]:
    """A corpus's or a language's figures, under the names that they have in a line."""
    return {f"{_GROUP}{group}/{name}": value for name, value in metrics.items()}


def by_group(line: Line) -> dict[str, Line]:
    found: dict[str, Line] = {}
    for key in (key for key in line if key.startswith(_GROUP)):
        group, _, name = key.removeprefix(_GROUP).rpartition("/")
        found.setdefault(group, {})[name] = line[key]
    return found


class MetricsLog:
    def __init__(self, path: Path, start: Progress, tensorboard: bool) -> None:
        """Forget what was logged after `start`: those updates are about to be made again."""
        self._path = path
        kept = [line for line in read_metrics(path) if line["update"] <= start.updates]
        atomic.write(path, "".join(json.dumps(line) + "\n" for line in kept))
        self._latest = {line["split"]: line["update"] for line in kept}
        self._board = Board(path.with_name("tensorboard"), start.updates + 1) if tensorboard else None

    def write(self, split: str, progress: Progress, metrics: dict[str, float]) -> None:
        if self._latest.get(split, 0) >= progress.updates:
            return
        self._latest[split] = progress.updates
        finite = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
        append_line(
            self._path, {"split": split, "update": progress.updates, "epoch": progress.epoch, **finite}
        )
        if self._board:
            self._board.add(progress.updates, {f"{split}/{name}": value for name, value in metrics.items()})
