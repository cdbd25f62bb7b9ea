"""metrics.jsonl, and the same figures in TensorBoard."""

import json
import math
from pathlib import Path

from torch.utils.tensorboard import SummaryWriter

from earful import atomic
from earful.experiment.json_lines import append_line, read_lines
from earful.progress import Progress


class MetricsLog:
    def __init__(self, path: Path, start: Progress, tensorboard: bool) -> None:
        """Forget what was logged after `start`: those updates are about to be made again."""
        self._path = path
        kept = [line for line in read_lines(path) if line["update"] <= start.updates]
        atomic.write_text(path, "".join(json.dumps(line) + "\n" for line in kept))
        self._latest = {line["split"]: line["update"] for line in kept}
        board = str(path.with_name("tensorboard"))
        self._board = SummaryWriter(board, purge_step=start.updates + 1) if tensorboard else None

    def write(self, split: str, progress: Progress, figures: dict[str, float]) -> None:
        if self._latest.get(split, 0) >= progress.updates:
            return
        self._latest[split] = progress.updates
        finite = {name: value if math.isfinite(value) else None for name, value in figures.items()}
        append_line(
            self._path, {"split": split, "update": progress.updates, "epoch": progress.epoch, **finite}
        )
        if self._board:
            for name, value in figures.items():
                self._board.add_scalar(f"{split}/{name}", value, progress.updates)

    def close(self) -> None:
        if self._board:
            self._board.close()
