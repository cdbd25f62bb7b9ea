"""TensorBoard's event file. It repeats the metrics, so no failure of it may end a run.

`SummaryWriter` writes on a thread, whose failure prints a traceback and can block the next call for ever.
"""

import logging
import os
import time
from pathlib import Path
from typing import Any

logger = logging.getLogger(__name__)


class Board:
    def __init__(self, folder: Path, first_step: int) -> None:
        """TensorBoard hides what earlier starts logged from `first_step` on."""
        self._path: Path | None = folder / f"events.out.tfevents.{time.time():.6f}.{os.getpid()}"
        self._append(file_version="brain.Event:2")
        self._append(step=first_step, session_log={"status": "START"})

    def add(self, step: int, scalars: dict[str, float]) -> None:
        self._append(
            step=step, summary={"value": [{"tag": t, "simple_value": v} for t, v in scalars.items()]}
        )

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
