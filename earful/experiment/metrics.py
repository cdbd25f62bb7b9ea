"""metrics.jsonl, and the same metrics in TensorBoard."""

import json
import logging
import math
import os
import time
from pathlib import Path
from typing import Any

from earful.io import atomic
from earful.io.json_lines import Line, append_line, fits, read_lines
from earful.progress import Progress

logger = logging.getLogger(__name__)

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
    """A corpus's or a language's metrics, under the names that they have in a line."""
    return {f"{_GROUP}{group}/{name}": value for name, value in metrics.items()}


def by_group(line: Line) -> dict[str, Line]:
    found: dict[str, Line] = {}
    for key, value in line.items():
        if key.startswith(_GROUP):
            group, _, name = key.removeprefix(_GROUP).rpartition("/")
            found.setdefault(group, {})[name] = value
    return found


class MetricsLog:
    def __init__(self, path: Path, start: Progress, tensorboard: bool) -> None:
        """Forget what was logged after `start`: those updates are about to be made again."""
        self._path = path
        kept = [line for line in read_metrics(path) if line["update"] <= start.updates]
        atomic.write(path, "".join(json.dumps(line) + "\n" for line in kept))
        self._latest = {line["split"]: line["update"] for line in kept}
        self._board = _TensorBoard(path.with_name("tensorboard"), start.updates + 1) if tensorboard else None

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


class _TensorBoard:
    """TensorBoard's event file. It only repeats the metrics, so no failure of it may end a run.

    `SummaryWriter` writes on a thread, whose failure prints a traceback and can block the next call for ever.
    """

    def __init__(self, folder: Path, first_step: int) -> None:
        """TensorBoard hides what earlier starts logged from `first_step` on."""
        self._path: Path | None = folder / f"events.out.tfevents.{time.time():.6f}.{os.getpid()}"
        self._append(file_version="brain.Event:2")
        self._append(step=first_step, session_log={"status": "START"})

    def add(self, step: int, scalars: dict[str, float]) -> None:
        values = [{"tag": tag, "simple_value": value} for tag, value in scalars.items()]
        self._append(step=step, summary={"value": values})

    def _append(self, **fields: Any) -> None:
        if self._path is None:
            return
        try:
            from tensorboard.compat.proto.event_pb2 import Event
            from tensorboard.summary.writer.record_writer import RecordWriter

            self._path.parent.mkdir(exist_ok=True)
            with self._path.open("ab") as file:
                RecordWriter(file).write(Event(wall_time=time.time(), **fields).SerializeToString())
        except Exception as error:
            logger.warning(
                "TensorBoard's %s cannot be written (%s). The run goes on without it.", self._path, error
            )
            self._path = None
