"""What a run may take over from a checkpoint: everything on a resume, the weights with --init-from."""

import logging
from collections.abc import Collection
from pathlib import Path
from typing import Any

from earful.config.model import ModelSettings
from earful.data.balance import BalanceConfig
from earful.errors import UserError
from earful.experiment.checkpoint import Checkpoint, weights_identity
from earful.experiment.folder import LAST
from earful.experiment.portable import RUN_CHECKPOINT, portable
from earful.interop.sources import announce_exceptions, locate, open_model, pretrained_with
from earful.io.identity import digest_of
from earful.objectives.recognition.recogniser import Recogniser
from earful.progress import Progress
from earful.settings import flag, spell
from earful.tasks.job import FOR_ONE_START
from earful.tasks.task import Task
from earful.training.probing import ProbingConfig
from earful.training.trainer import RunLength

logger = logging.getLogger(__name__)

_NOT_WORTH_A_NOTE = {*FOR_ONE_START, "exp_dir", "plugin", "nominal_max_duration"}
_DATA_NAMES = {
    "train": "training manifests",
    "valid": "validation manifests",
    "labels": "labels",
    "vocabulary": "tokens",
    "transcripts": "transcripts",
    "groups": "balanced groups",
}
_SHAPE_THE_PLAN = {"max_duration", "max_sample_size", "seed", "speed_factors", *BalanceConfig.rules()}
# Where the inputs lie and what they run on may change after the end, and a probe is still taken then.
_FREE_AFTER_THE_END = {
    *("manifest_dir", "train_cuts", "valid_cuts", "label_dir", "bpe_model", "init_from", "pretrained_dir"),
    *("device", "world_size", "master_port", "num_workers"),
    *ProbingConfig.rules(),
}


def check_resumable(path: Path, checkpoint: Checkpoint, task: Task) -> None:
    run, stored, values = task.run, checkpoint["settings"], task.run.to_values()
    _check_source(path, checkpoint, task)
    if stored.get("pretrained_dir") and not values.get("pretrained_dir", True):
        raise UserError(
            f"{path.parent} holds a run that began with --pretrained-dir {stored['pretrained_dir']}. Give "
            "that flag to resume it, or another --exp-dir to train from scratch."
        )
    were, are = portable(stored), portable(values)
    changed = {
        name: f"{flag(name)} was {spell(stored[name])} and is now {spell(value)}"
        for name, value in values.items()
        if name in stored and were[name] != are[name] and name not in _NOT_WORTH_A_NOTE
    }
    refused = [changed[name] for name in run.architecture() if name in changed]
    for key, name in _DATA_NAMES.items():
        before, now = checkpoint["data"].get(key), task.data.get(key)
        if before and now and before["identity"] != now["identity"]:
            refused.append(f"the {name} differ (were {_describe(before)}; are {_describe(now)})")
        elif before and now and len({before.get("audio"), now.get("audio")} - {None}) > 1:
            refused.append(f"the {name} name audio that has changed")
    if refused:
        raise UserError(
            f"Cannot resume from {path}: {'; '.join(refused)}. Undo that, or begin a new run in another "
            "--exp-dir, where --init-from can take over the weights."
        )
    _refuse_flags_after_the_end(path, Progress(**checkpoint["progress"]), task, changed.keys())
    if gone := task.train.cuts.missing_audio():
        raise UserError(
            f"Cannot resume from {path}: most of its audio is gone, such as {gone}. If the audio moved, "
            "run `earful prepare` again."
        )
    if changed:
        logger.warning("Flags have changed since %s: %s.", path.name, "; ".join(changed.values()))
    if checkpoint["progress"]["batches"] and changed.keys() & _SHAPE_THE_PLAN:
        logger.warning("That reorders the current epoch, so it will repeat some cuts and miss others.")


def _refuse_flags_after_the_end(path: Path, progress: Progress, task: Task, changed: Collection[str]) -> None:
    run = task.run
    limit = RunLength(run.loop.max_updates, run.loop.num_epochs, run.model.build_schedule()).reached(progress)
    if limit is None or run.health.print_diagnostics:
        return
    typed = {name for part in run.parts() for name in part.typed} - _FREE_AFTER_THE_END
    # The limit itself has its effect, which is to stop.
    idle = [flag(name) for name in changed if name in typed and flag(name) != limit.split()[0]]
    if idle:
        raise UserError(
            f"The run in {path.parent} is over, as {limit} is reached, so {' and '.join(idle)} would have no "
            "effect. Raise that limit to train on, or give another --exp-dir to begin a new run."
        )


def _check_source(path: Path, checkpoint: Checkpoint, task: Task) -> None:
    """A run needs its source only once, but a flag that names another one must not pass unnoticed."""
    if taken := checkpoint["data"].get("source"):
        task.data["source"] = taken
    if (source := task.run.source) is None:
        return
    name = "init_from" if task.run.checkpoints.init_from else "pretrained_dir"
    before, here = checkpoint["settings"].get(name), locate(source)
    place = digest_of([str(source)])  # The settings do not hold the whole path.
    same_place = before == str(source) or bool(taken and taken.get("place") == place)
    if not before:
        same = False
    elif not here.exists():
        same = same_place or (not taken and same_name(before, source))
    elif taken:
        same = weights_identity(open_model(here, verify=False)["model"].values()) == taken["identity"]
    else:  # Checkpoints of commit e242c7c do not say which weights they took.
        same = here.stat().st_mtime <= path.stat().st_mtime if same_place else same_name(before, source)
    if not same and not same_place:
        resume = f"the {flag(name)} that it began with ({before})" if before else f"no {flag(name)}"
        raise UserError(
            f"{flag(name)} begins a new run, but {path.parent} holds one that began otherwise. Give another "
            f"--exp-dir or, to resume it, {resume}."
        )
    if taken:
        taken["place"] = place
    if not same:
        logger.warning(
            "%s has changed since this run took its weights. To use the new ones, change --exp-dir.", source
        )


def same_name(first: Path | str, second: Path | str) -> bool:
    """Whether two sources are alike in what a move leaves of a path, and in what a checkpoint stores."""

    def name(source: Path) -> tuple[str, ...]:
        if source.name == LAST:
            return (source.parent.name,)
        return source.parts[-2:] if RUN_CHECKPOINT.fullmatch(source.name) else source.parts[-1:]

    return name(Path(first)) == name(Path(second))


def _describe(data: dict[str, Any]) -> str:
    return f"{data['description']}, hash {data['identity'][:8]}"


def initialise_from(task: Task) -> None:
    """Take the source's backbone, and its head too if that means the same thing here."""
    if task.run.source is None:
        return
    path, objective = locate(task.run.source), task.objective
    checkpoint = open_model(path)
    announce_exceptions(checkpoint)
    task.data["source"] = {
        "identity": weights_identity(checkpoint["model"].values()),
        "description": "the first weights",
        "place": digest_of([str(task.run.source)]),
        "pretrained_with": pretrained_with(checkpoint),
    }
    weights, own = checkpoint["model"], objective.state_dict()
    misfit, head = _misfit(checkpoint, task), {}
    if not misfit and isinstance(objective, Recogniser):
        head = objective.fitting_heads(weights)
        if new := [name for name in objective.heads if f"{name}.output.bias" not in head]:
            logger.info("The %s head is new, as the source has none of that shape.", " and the ".join(new))
    elif not misfit:
        head = weights
    objective.load_state_dict(
        own | head | {name: w for name, w in weights.items() if name.startswith("backbone.")}
    )
    if misfit:
        objective.adopt_backbone()
    logger.info(
        "Starting from the weights of %s.%s", path, f" The head is reset, as {misfit}." if misfit else ""
    )


def _misfit(source: Checkpoint, task: Task) -> str | None:
    """Why the source's head means nothing here."""
    weights, theirs, ours = source["model"], source["data"], task.data
    if all(name.startswith("backbone.") for name in weights):
        return "it has none"
    if ModelSettings.of(source).choices.objective != task.run.model.choices.objective:
        return "it was trained with another objective"
    if config := task.run.finetuning:
        old = list(theirs["vocabulary"]["tokens"])
        extends = list(ours["vocabulary"]["tokens"][: len(old)]) == old
        return "--new-head asks" if config.new_head else None if extends else "it was trained on other tokens"
    if {name: w.shape for name, w in weights.items()} != {
        n: w.shape for n, w in task.objective.state_dict().items()
    }:
        return "it has another shape"
    labels = [data.get("labels", {}).get("identity") for data in (theirs, ours)]
    return None if labels[0] == labels[1] else "it was trained on other labels"
