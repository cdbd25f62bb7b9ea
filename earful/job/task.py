"""What differs between pretraining and fine-tuning."""

from dataclasses import dataclass
from typing import Any

from earful.config import Values
from earful.data.loader import Loader
from earful.objective import Objective


@dataclass(frozen=True)
class Task:
    values: Values  # With what the data has settled.
    objective: Objective
    train: Loader
    valid: Loader
    data: dict[str, Any]  # name -> at least an `identity` and a `description`; a resume compares them.
    left_out_long_cuts: bool = False  # A larger --max-duration would take them in.
