"""The data and the model of a fine-tuning run."""

import hashlib
import logging
import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from pathlib import Path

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
from earful.text.normalisation import normalise
from earful.text.vocabulary import Vocabulary, earlier_bpe_model
from earful.train.task import Task

logger = logging.getLogger(__name__)


def finetuning_task(run: Run, began_with: Mapping[str, str]) -> Task:
    assert run.finetuning
    config, split_config = run.finetuning, _with_subset(run.splits, run.finetuning.subset)
    splits = read_splits(split_config, transcribed=True)
    texts = [normalise(text) for text in splits[0].texts]
    if config.bpe_model:
        vocabulary = _bpe_vocabulary(config.bpe_model, began_with.get("vocabulary"))
    else:
        vocabulary = Vocabulary.of_characters(texts)
    objective = run.model.build(vocabulary)
    assert isinstance(objective, Recogniser)
    loaders = []
    for role, cuts in zip(("training", "validation"), splits, strict=True):
        rows, transcripts = _usable(cuts, role, _problem_finder(objective, run.plan), vocabulary)
        loaders.append(PaddingLoader(cuts.take(rows), objective.target_drawer(), run.plan, transcripts))
    kind = "BPE pieces" if config.bpe_model else "characters"
    data = {
        "vocabulary": {
            "identity": vocabulary.identity,
            "description": f"{len(vocabulary.tokens) - 1} {kind}",
            **asdict(vocabulary),
        },
        "transcripts": {
            "identity": hashlib.sha256("\n".join(texts).encode()).hexdigest()[:16],
            "description": f"{sum(len(text.split()) for text in texts):,} words",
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


def _bpe_vocabulary(path: Path, began_with: str | None) -> Vocabulary:
    vocabulary = Vocabulary.of_bpe_model(path)
    if (
        began_with
        and began_with != vocabulary.identity
        and (kept := earlier_bpe_model(path, began_with)).is_file()
    ):
        logger.warning(
            f"{path} is a new model. This run goes on with the one that it began with, {kept}. To train with "
            "the new one, give another --exp-dir."
        )
        return Vocabulary.of_bpe_model(kept)
    return vocabulary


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
    cuts: CutTable, role: str, problem: Callable[[Transcript], str | None], vocabulary: Vocabulary
) -> tuple[np.ndarray, list[Transcript]]:
    """Name the cuts that cannot be trained on, and return the rows and transcripts of the others."""
    usable, left_out, strangers = {}, defaultdict(list), set()
    for row, text in enumerate(map(normalise, cuts.texts)):
        if (tokens := vocabulary.encode(text)) is None:
            strangers |= {character for character in set(text) if vocabulary.encode(character) is None}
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
        notes.append(f"The characters are {some_of(sorted(strangers), 30)}; transcripts are in upper case.")
    if len(usable) < len(cuts) / 2:
        raise UserError(" ".join([*notes, "That is most of them. Check the transcripts and these flags."]))
    if notes:
        logger.warning("%s", " ".join(notes))
    return np.array(list(usable)), list(usable.values())
