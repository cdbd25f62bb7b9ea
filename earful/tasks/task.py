"""The data and the model of a run, which is where pretraining and fine-tuning differ."""

import logging
import math
from dataclasses import dataclass, replace
from pathlib import Path

from earful.batch import SAMPLE_RATE
from earful.config.components import DISTILL, objective_class
from earful.config.run import RunConfig
from earful.data.cuts import CutTable
from earful.data.label_source import open_labels
from earful.data.loader import CroppingLoader, Loader, PaddingLoader
from earful.data.manifest import find_manifests
from earful.data.plan import CropConfig
from earful.data.splits import SplitConfig, SplitRules, read_splits, split_manifests
from earful.experiment.checkpoint import Data
from earful.objective import Objective
from earful.objectives.recognition.recogniser import Recogniser
from earful.tasks.distillation import build_student
from earful.tasks.transcripts import Transcripts, choose_vocabulary
from earful.text.rule import TextRule
from earful.text.survey import survey
from earful.text.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

_MOST_SURVEYED = 300_000


@dataclass(frozen=True)
class Task:
    """What a `Job` becomes once its data is read: the model, and the loaders that feed it."""

    run: RunConfig  # With what the data has settled.
    objective: Objective
    train: Loader
    valid: Loader
    manifests: list[Path]  # Of the training cuts.
    data: Data  # For the checkpoints.
    left_out_long_cuts: bool = False  # A larger --max-duration would take them in.


def pretraining_task(run: RunConfig, resumed_data: Data, rules: SplitRules) -> Task:
    """`resumed_data` comes from the run's checkpoint, and is empty for a new run."""
    assert run.labels and isinstance(run.plan, CropConfig)
    crop = run.plan
    splits = read_splits(run.splits, balance=run.balance, rules=rules)
    labels = None
    data: Data = {}
    if objective_class(run.model.choices.objective).needs.labels:
        identity = resumed_data["labels"]["identity"] if "labels" in resumed_data else None
        labels = open_labels(run.labels, run.splits, run.model.num_classes, identity)
        labels.check_usable(*splits)
        run = replace(run, model=run.model.with_classes(labels.num_clusters))
        description = f"{labels.num_clusters} clusters at {labels.rate:g} Hz"
        data["labels"] = labels.info | {"description": description}
    objective: Objective
    if run.model.choices.objective == DISTILL:
        objective, data = build_student(run)
    else:
        objective = run.model.build(adaptation=run.adaptation)
    train, valid = (CroppingLoader(cuts, objective.target_drawer(), crop, labels) for cuts in splits)
    manifests, _ = split_manifests(run.splits, rules)
    return Task(run, objective, train, valid, manifests, data)


def finetuning_task(run: RunConfig, resumed_data: Data, rules: SplitRules) -> Task:
    assert run.finetuning
    subset = run.finetuning.subset
    splits = with_subset(run.splits, subset)
    if subset in ("1h", "10h") and not splits.train_cuts and not run.splits.full_libri:
        logger.info("%s has no %s subset, so all its training cuts are used.", splits.manifest_dir, subset)
    train_cuts, valid_cuts = read_splits(
        splits, transcribed=True, balance=run.balance, rules=rules, longest_valid=run.plan.max_duration
    )
    begun = Vocabulary.of_stored(resumed_data["vocabulary"]) if "vocabulary" in resumed_data else None
    vocabulary = choose_vocabulary(run, train_cuts, begun)
    if not begun or run.loop.dry_run:
        _survey(train_cuts, vocabulary.rule)
    recogniser = run.model.build(vocabulary, run.adaptation)
    assert isinstance(recogniser, Recogniser)

    def loader(transcripts: Transcripts) -> PaddingLoader:
        cuts = transcripts.usable(run.plan.max_duration, begun=bool(begun))
        draw_targets = recogniser.target_drawer()
        return PaddingLoader(cuts, draw_targets, run.plan, transcripts.transcribe, transcripts.fits)

    transcripts = Transcripts(train_cuts, "training", recogniser, lenient=False)
    train = loader(transcripts)
    train.speeds = run.finetuning.speed_factors
    valid = loader(Transcripts(valid_cuts, "validation", recogniser, rules.validates_unknown_characters))
    data: Data = {
        "vocabulary": vocabulary.to_stored(),
        "transcripts": {
            "identity": transcripts.about["identity"],
            "description": f"{transcripts.about['words']:,} words",
            "longest_seconds": float(train.cuts.samples.max() / SAMPLE_RATE),
        },
    }
    if not run.source:
        logger.info("Training from scratch, as there is no --pretrained-dir.")
    longest = max(train_cuts.samples.max(), valid_cuts.samples.max()) / SAMPLE_RATE
    manifests, _ = split_manifests(splits, rules)
    return Task(run, recogniser, train, valid, manifests, data, longest > run.plan.max_duration)


def with_subset(splits: SplitConfig, subset: str | None) -> SplitConfig:
    """The splits with the training manifests that --subset names, if there are such."""
    if splits.train_cuts or splits.full_libri:
        return splits
    name = "train-clean-100" if subset in (None, "100h") else f"finetune-{subset}"
    return replace(splits, train_cuts=tuple(find_manifests(splits.manifest_dir, name)), full_libri=True)


def _survey(cuts: CutTable, rule: TextRule) -> None:
    step = math.ceil(len(cuts) / _MOST_SURVEYED)
    if step > 1:
        logger.info(f"This survey reads one transcript in {step:,}.")
    survey(cuts.texts[::step], rule)
