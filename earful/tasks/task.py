"""What differs between pretraining and fine-tuning."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from earful.config.run import Run
from earful.data.loader import Loader
from earful.objective import Objective


@dataclass(frozen=True)
class Task:
    run: Run  # With what the data has settled.
    objective: Objective
    train: Loader
    valid: Loader
    manifests: list[Path]  # Of the training cuts.
    data: dict[str, Any]  # name -> at least an `identity` and a `description`; a resume compares them.
    left_out_long_cuts: bool = False  # A larger --max-duration would take them in.
