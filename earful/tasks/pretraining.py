"""The data and the model of a pretraining run."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from earful.config.components import objective_class
from earful.config.run import Run
from earful.data.label_source import open_labels
from earful.data.loader import CroppingLoader
from earful.data.plan import CropConfig
from earful.data.splits import read_splits, selection_of, split_manifests
from earful.tasks.task import Task


def pretraining_task(run: Run, began_with: Mapping[str, Any]) -> Task:
    assert run.labels and isinstance(run.plan, CropConfig)
    crop, selection = run.plan, selection_of(began_with)
    splits = read_splits(run.splits, balance=run.balance, selection=selection)
    labels, data = None, dict[str, Any]()
    if objective_class(run.model.choices.objective).needs.labels:
        labels = open_labels(
            run.labels, run.splits, run.model.num_classes, began_with.get("labels", {}).get("identity")
        )
        labels.check_usable(*splits)
        run = replace(run, model=run.model.with_classes(labels.num_clusters))
        data["labels"] = labels.info | {
            "description": f"{labels.num_clusters} clusters at {labels.rate:g} Hz"
        }
    objective = run.model.build()
    train, valid = (CroppingLoader(cuts, objective.target_drawer(), crop, labels) for cuts in splits)
    return Task(run, objective, train, valid, split_manifests(run.splits, selection)[0], data)
