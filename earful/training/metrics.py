"""metrics.jsonl, and the same figures in TensorBoard."""

import json
import math
from pathlib import Path
from typing import Any

from torch.utils.tensorboard import SummaryWriter

from earful import atomic
from earful.progress import Progress


def read_metrics(path: Path) -> list[dict[str, Any]]:
    """The complete lines. A killed run may have left half of one."""
    lines = []
    for text in path.read_text(errors="replace").splitlines() if path.exists() else []:
        try:
            lines.append(json.loads(text))
        except json.JSONDecodeError:
            continue
    return lines


class MetricsLog:
    def __init__(self, path: Path, start: Progress, tensorboard: bool) -> None:
        """Forget what was logged after `start`: those updates are about to be made again."""
        self._path = path
        kept = [line for line in read_metrics(path) if line["update"] <= start.updates]
        atomic.write_text(path, "".join(json.dumps(line) + "\n" for line in kept))
        self._latest = {line["split"]: line["update"] for line in kept}
        board = str(path.with_name("tensorboard"))
        self._board = SummaryWriter(board, purge_step=start.updates + 1) if tensorboard else None

    def write(self, split: str, progress: Progress, figures: dict[str, float]) -> None:
        if self._latest.get(split, 0) >= progress.updates:
            return
        self._latest[split] = progress.updates
        finite = {name: value if math.isfinite(value) else None for name, value in figures.items()}
        line = {"split": split, "update": progress.updates, "epoch": progress.epoch, **finite}
        with self._path.open("a") as file:
            file.write(json.dumps(line) + "\n")
        if self._board:
            for name, value in figures.items():
                self._board.add_scalar(f"{split}/{name}", value, progress.updates)

    def close(self) -> None:
        if self._board:
            self._board.close()
