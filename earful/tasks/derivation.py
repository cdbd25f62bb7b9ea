"""What a run's defaults follow from besides its flags: the model that it begins with, and its hours."""

import logging

from earful.config.components import Choices
from earful.config.continuing import CONTINUED
from earful.config.presets import FULL_SIZE
from earful.config.run import Run
from earful.config.situation import AMOUNTS, DERIVED_WORDS, KEPT_HEAD
from earful.data.cuts import describe_duration, read_cuts
from earful.data.splits import SplitConfig, split_manifests
from earful.errors import UserError
from earful.experiment.checkpoint import Checkpoint
from earful.settings import Values
from earful.tasks.finetuning import with_subset

logger = logging.getLogger(__name__)

# The first updates of a run. They shrink with its length.
_PHASES = ("warmup_updates", "freeze_finetune_updates")


def words_of_new_run(known: Values, keeps_head: bool) -> set[str]:
    """`known` holds the flags, and what the source model settles."""
    choices, words = Choices.from_values(known), set[str]()
    if keeps_head:
        words.add(KEPT_HEAD)
    if known.get("init_from") and not choices.finetunes:
        words.add(CONTINUED)
    goes_by_hours = CONTINUED in words or (choices.finetunes and not known.get("subset"))
    if choices.preset in FULL_SIZE and goes_by_hours and (seconds := _seconds(known, choices.finetunes)):
        words.add(amount := next(name for name, most in AMOUNTS.items() if seconds / 3600 < most))
        audio = "transcribed audio" if choices.finetunes else "audio"
        logger.info(
            "With %s of %s, the defaults are those for %s.", describe_duration(seconds), audio, amount
        )
    return words


def words_of_begun_run(checkpoint: Checkpoint) -> set[str]:
    if "defaults" in checkpoint:
        return set(DERIVED_WORDS.intersection(checkpoint["defaults"]["situation"]))
    return set()


def shortened(defaults: Run, given: Values) -> Run:
    """For a run from a model: with a lower --total-updates, its first phases keep their share of the run."""
    values = defaults.to_values()
    limit = "total_updates" if "total_updates" in values else "max_updates"  # Eden has only the latter.
    usual, wanted = values[limit], given.get(limit)
    if not usual or not wanted or not 0 < wanted < usual:
        return defaults
    return Run.from_values(values | {n: values[n] * wanted // usual for n in _PHASES if n in values})


def _seconds(known: Values, finetunes: bool) -> float | None:
    try:
        splits = SplitConfig.from_values({"full_libri": not finetunes} | known)
        cuts = read_cuts(split_manifests(with_subset(splits, None) if finetunes else splits)[0])
    except UserError:  # The run says what is wrong when it reads its data.
        return None
    return (cuts.take(~cuts.texts.empty) if finetunes else cuts).seconds
