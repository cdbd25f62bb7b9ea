"""The data and the model of a pretraining run."""

from typing import Any

from earful.build import build_objective
from earful.config import Values
from earful.data.label_source import LabelSource, open_labels
from earful.data.loader import CroppingLoader
from earful.data.plan import CropConfig
from earful.data.splits import SplitConfig, read_splits
from earful.job.task import Task


def pretraining_task(values: Values) -> Task:
    split_config = SplitConfig.from_values(values)
    splits, labels, data = read_splits(split_config), None, dict[str, Any]()
    if "num_classes" in values:  # The objective predicts labels.
        labels = open_labels(LabelSource.from_values(values), split_config, values["num_classes"])
        labels.check_usable(*splits)
        values = values | {"num_classes": values["num_classes"] or labels.num_clusters}
        data["labels"] = labels.info | {
            "description": f"{labels.num_clusters} clusters at {labels.rate:g} Hz"
        }
    objective = build_objective(values)
    config = CropConfig.from_values(values)
    train, valid = (CroppingLoader(cuts, objective.target_drawer(), config, labels) for cuts in splits)
    return Task(values, objective, train, valid, data)
