"""The data and the model of a fine-tuning run."""

import hashlib
import logging
import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from earful.batch import SAMPLE_RATE, Transcript
from earful.build.run import Run
from earful.data.cuts import CutTable
from earful.data.loader import PaddingLoader
from earful.data.manifest import find_manifests
from earful.data.plan import PlanConfig
from earful.data.splits import SplitConfig, read_splits, split_manifests
from earful.errors import UserError, some_of
from earful.objectives.recognition.ctc import frames_needed
from earful.objectives.recognition.recogniser import Recogniser
from earful.text.survey import survey
from earful.text.vocabulary import Vocabulary
from earful.train.task import Task
from earful.train.tokens import choose_vocabulary

logger = logging.getLogger(__name__)


def finetuning_task(run: Run, began_with: Mapping[str, Any]) -> Task:
    assert run.finetuning
    split_config = _with_subset(run.splits, run.finetuning.subset)
    splits = read_splits(split_config, transcribed=True)
    begun = Vocabulary.of_stored(began_with["vocabulary"]) if "vocabulary" in began_with else None
    vocabulary, texts = choose_vocabulary(run, splits[0].texts, begun)
    if not begun or run.loop.dry_run:
        survey(splits[0].texts, vocabulary.rule)
    # Runs from before that entry validate only on what they can spell, and must keep their cuts.
    scores_all = began_with.get("transcripts", {"scores_all": True}).get("scores_all", False)
    objective = run.model.build(vocabulary)
    assert isinstance(objective, Recogniser)
    loaders = []
    for role, cuts in zip(("training", "validation"), splits, strict=True):
        lenient = scores_all and role == "validation"
        rows, transcripts = _usable(cuts, role, _problem_finder(objective, run.plan), vocabulary, lenient)
        loaders.append(PaddingLoader(cuts.take(rows), objective.target_drawer(), run.plan, transcripts))
    data = {
        "vocabulary": vocabulary.to_stored(),
        "transcripts": {
            "identity": hashlib.sha256("\n".join(texts).encode()).hexdigest()[:16],
            "description": f"{sum(len(text.split()) for text in texts):,} words",
            "scores_all": scores_all,
            "longest_seconds": float(loaders[0].cuts.samples.max() / SAMPLE_RATE),
        },
    }
    if not run.source:
        logger.info("Training from scratch, as there is no --pretrained-dir.")
    if objective.config.freeze_finetune_updates >= (
        run.loop.max_updates or run.model.build_schedule().length or math.inf
    ):
        logger.warning("The run ends within --freeze-finetune-updates, so only the heads will train.")
    longest = max(cuts.samples.max() for cuts in splits) / SAMPLE_RATE
    manifests, _ = split_manifests(split_config)
    return Task(run, objective, loaders[0], loaders[1], manifests, data, longest > run.plan.max_duration)


def _with_subset(splits: SplitConfig, subset: str) -> SplitConfig:
    if splits.train_cuts or splits.full_libri:
        return splits
    found = find_manifests(
        splits.manifest_dir, "train-clean-100" if subset == "100h" else f"finetune-{subset}"
    )
    if not found and subset != "100h":
        logger.warning("%s has no %s subset, so all its training cuts are used.", splits.manifest_dir, subset)
    return replace(splits, train_cuts=tuple(found), full_libri=True)


def _problem_finder(objective: Recogniser, plan: PlanConfig) -> Callable[[Transcript], str | None]:
    def problem(transcript: Transcript) -> str | None:
        if transcript.samples > plan.max_duration * SAMPLE_RATE:
            return f"they are longer than --max-duration {plan.max_duration:g}"
        needed = frames_needed(transcript.tokens) if objective.ctc else len(transcript.tokens)
        fits = needed <= objective.backbone.frontend.count_frames(transcript.samples)
        return None if fits else "their transcripts have more tokens than fit their frames"

    return problem


def _usable(
    cuts: CutTable,
    role: str,
    problem: Callable[[Transcript], str | None],
    vocabulary: Vocabulary,
    lenient: bool,
) -> tuple[np.ndarray, list[Transcript]]:
    """Name the cuts that cannot be trained on, and return the rows and transcripts of the others.

    If `lenient`, characters outside the vocabulary are left out of the loss, and count as errors.
    """
    usable, left_out, strangers = {}, defaultdict(list), set()
    for row, text in enumerate(map(vocabulary.rule, cuts.texts)):
        if (tokens := vocabulary.encode(text)) is None:
            strangers |= {character for character in set(text) if vocabulary.encode(character) is None}
            tokens = vocabulary.encode_known(text) or None if lenient else None
        if tokens is None:
            left_out["they have characters outside the vocabulary"].append(cuts.ids[row])
        elif not tokens:
            left_out["their transcripts have no words"].append(cuts.ids[row])
        elif reason := problem(transcript := Transcript(int(cuts.samples[row]), tokens, text)):
            left_out[reason].append(cuts.ids[row])
        else:
            usable[row] = transcript
    notes = [
        f"{len(ids)} {role} cuts are left out, as {reason}: {some_of(ids, 10)}."
        for reason, ids in left_out.items()
    ]
    if strangers:
        effect = ", which count as errors" * lenient
        notes.append(
            f"Characters outside the vocabulary, in {role}: {some_of(sorted(strangers), 30)}{effect}."
        )
    if len(usable) < len(cuts) / 2:
        raise UserError(" ".join([*notes, "That is most of them. Check the transcripts and these flags."]))
    if notes:
        logger.warning("%s", " ".join(notes))
    return np.array(list(usable)), list(usable.values())
