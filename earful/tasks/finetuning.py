"""The data and the model of a fine-tuning run."""

import logging
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from earful.batch import SAMPLE_RATE
from earful.config.run import Run
from earful.data.loader import PaddingLoader
from earful.data.manifest import find_manifests
from earful.data.splits import SplitConfig, read_splits, selection_of, split_manifests
from earful.objectives.recognition.recogniser import Recogniser
from earful.tasks.task import Task
from earful.tasks.tokens import choose_vocabulary
from earful.tasks.transcripts import Transcripts
from earful.text.survey import survey
from earful.text.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

_MOST_SURVEYED = 300_000


def finetuning_task(run: Run, began_with: Mapping[str, Any]) -> Task:
    assert run.finetuning
    subset = run.finetuning.subset
    split_config = with_subset(run.splits, subset)
    if subset in ("1h", "10h") and not split_config.train_cuts and not run.splits.full_libri:
        logger.info(
            "%s has no %s subset, so all its training cuts are used.", run.splits.manifest_dir, subset
        )
    selection = selection_of(began_with)
    splits = read_splits(split_config, True, run.balance, selection, longest_valid=run.plan.max_duration)
    begun = Vocabulary.of_stored(began_with["vocabulary"]) if "vocabulary" in began_with else None
    vocabulary = choose_vocabulary(run, splits[0], begun)
    if not begun or run.loop.dry_run:
        if (step := math.ceil(len(splits[0]) / _MOST_SURVEYED)) > 1:
            logger.info(f"This survey reads one transcript in {step:,}.")
        survey(splits[0].texts[::step], vocabulary.rule)
    # Runs from before that entry validate only on what they can spell, and must keep their cuts.
    scores_all = began_with.get("transcripts", {"scores_all": True}).get("scores_all", False)
    objective = run.model.build(vocabulary)
    assert isinstance(objective, Recogniser)
    train, valid = (
        Transcripts(cuts, role, objective, lenient=scores_all and role == "validation")
        for role, cuts in zip(("training", "validation"), splits, strict=True)
    )
    loaders = [
        PaddingLoader(
            each.usable(run.plan.max_duration, begun=bool(begun)),
            objective.target_drawer(),
            run.plan,
            each.transcribe,
            each.fits,
        )
        for each in (train, valid)
    ]
    loaders[0].speeds = run.finetuning.speed_factors
    data = {
        "vocabulary": vocabulary.to_stored(),
        "transcripts": {
            "identity": train.about["identity"],
            "description": f"{train.about['words']:,} words",
            "scores_all": scores_all,
            "longest_seconds": float(loaders[0].cuts.samples.max() / SAMPLE_RATE),
        },
    }
    if not run.source:
        logger.info("Training from scratch, as there is no --pretrained-dir.")
    if objective.config.freeze_finetune_updates >= (
        run.loop.max_updates or run.model.build_schedule().length or math.inf
    ):
        logger.warning(
            "The run ends within --freeze-finetune-updates, so only the heads will train. For a short run "
            "that trains the encoder too, lower that flag, or give --total-updates in place of --max-updates."
        )
    longest = max(cuts.samples.max() for cuts in splits) / SAMPLE_RATE
    manifests, _ = split_manifests(split_config, selection)
    return Task(run, objective, loaders[0], loaders[1], manifests, data, longest > run.plan.max_duration)


def with_subset(splits: SplitConfig, subset: str | None) -> SplitConfig:
    if splits.train_cuts or splits.full_libri:
        return splits
    name = "train-clean-100" if subset in (None, "100h") else f"finetune-{subset}"
    return replace(splits, train_cuts=tuple(find_manifests(splits.manifest_dir, name)), full_libri=True)
