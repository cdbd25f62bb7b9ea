"""Which cuts a run trains and validates on."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from earful.batch import FRAME_WINDOW, SAMPLE_RATE
from earful.data.balance import BalanceConfig, Groups
from earful.data.cuts import CutTable, among, read_cuts
from earful.data.holdout import hold_out, of_leaving_speakers, unvalidated
from earful.data.leaks import copies_of, describe_leaks, find_leaks, held_out_manifests, is_named_as_held_out
from earful.data.manifest import corpus_of, find_manifests, read_manifest_cuts
from earful.errors import UserError, some_of
from earful.settings import Settings, setting

logger = logging.getLogger(__name__)

SHORTEST_CLIP = 4 * FRAME_WINDOW  # Four frames: two to mask and contrast, and some context.
LONGEST_UNCUT = 40.0  # Seconds. LibriSpeech's utterances reach 35.
_SAMPLE_ID = re.compile(r"(awb|kal16|rms|slt)-\d+-\d+")  # It begins with one of the sample's voices.


@dataclass(frozen=True)
class SplitConfig(Settings):
    """Data"""

    manifest_dir: Path = setting(
        Path("data/manifests"),
        "folder of *_cuts_train* and *_cuts_dev* manifests",
        needs=(
            "--train-cuts or --valid-cuts left out",
            lambda s: not (s.train_cuts and s.valid_cuts),
        ),
    )
    train_cuts: tuple[Path, ...] = setting((), "training manifests, in place of those", repeatable=True)
    valid_cuts: tuple[Path, ...] = setting((), "validation manifests, in place of those", repeatable=True)
    full_libri: bool = setting(
        True,
        "1: all training manifests; 0: train-clean-100 alone",
        needs=("--train-cuts left out", lambda s: not s.train_cuts),
    )
    min_keep_size: int = setting(32_000, "leave out cuts with fewer samples", at_least=SHORTEST_CLIP)
    max_keep_size: int | None = setting(None, "leave out cuts with more samples", at_least=SHORTEST_CLIP)


@dataclass(frozen=True)
class SplitRules:
    """How a run chooses its cuts. Its checkpoints hold the rules, so it keeps the cuts that it began with."""

    skips_sample: bool = True  # The synthetic sample joins no other corpus.
    skips_ignored: bool = True  # Fine-tuning leaves out cuts whose transcript says to ignore them.
    validates_every_corpus: bool = True  # Otherwise cuts are held out only if there is no dev split at all.
    skips_copies: bool = True  # Fine-tuning leaves out the copies of the cuts that it holds out.
    refuses_bad_splits: bool = True  # Those with held-out audio in training, or with mostly short cuts.
    validates_unknown_characters: bool = True  # They count as errors. Otherwise their cuts are left out.


def is_sample(manifest: Path) -> bool:
    """Of the bundled sample, and not of a user's folder of that name."""
    if corpus_of(manifest) != "sample":
        return False
    first = next(read_manifest_cuts(manifest), None)
    return first is not None and bool(_SAMPLE_ID.fullmatch(first.id))


def without_sample(manifests: Sequence[Path]) -> list[Path]:
    """The synthetic sample stays only if there is nothing else."""
    return [path for path in manifests if not is_sample(path)] or list(manifests)


def split_manifests(config: SplitConfig, rules: SplitRules = SplitRules()) -> tuple[list[Path], list[Path]]:
    """The training manifests, and the validation manifests if there are any."""
    folder = config.manifest_dir
    split = "train" if config.full_libri else "train-clean-100"
    train = list(config.train_cuts) or find_manifests(folder, split)
    if not train:
        others = [path.name for path in find_manifests(folder)]
        remedy = (
            f"Name one of {some_of(others)} with --train-cuts"
            if others
            else "Run ./prepare.sh or `earful prepare`"
        )
        raise UserError(f"{folder} has no manifest named *_cuts_{split}*.jsonl.gz. {remedy}.")
    dev = find_manifests(folder, "dev") if folder.is_dir() and not config.valid_cuts else []
    if rules.skips_sample and not config.train_cuts:
        train = without_sample(train)
    if rules.skips_sample and not any(map(is_sample, train)):
        dev = [path for path in dev if not is_sample(path)]
    return train, list(config.valid_cuts) or dev


def read_splits(
    config: SplitConfig,
    transcribed: bool = False,
    balance: BalanceConfig | None = None,
    rules: SplitRules = SplitRules(),
    longest_valid: float = np.inf,
) -> tuple[CutTable, CutTable]:
    """Return the training and the validation cuts: all, or those with a transcript.

    Cuts of more than `longest_valid` seconds cannot validate, so a dev split of only those counts as none.
    """
    train_manifests, valid_manifests = split_manifests(config, rules)
    logger.info("Manifests: %s.", some_of([path.name for path in train_manifests + valid_manifests], 8))
    if not config.train_cuts and not any(map(is_sample, train_manifests)):
        for path in filter(is_sample, find_manifests(config.manifest_dir, "train")):
            logger.info("The synthetic sample is left out. To train on it too, add %s to --train-cuts.", path)
    everything = _candidates(train_manifests, "training", transcribed, rules)
    train = _within_limits(everything, config, "training")
    if transcribed and train.automatic.any():
        logger.info("Automatic transcripts: %s.", describe_share(train, train.automatic))
    if rules.refuses_bad_splits and "min_keep_size" not in config.typed:
        _refuse_mostly_short(everything, config)
    _check_held_out(train_manifests, valid_manifests, config, rules)
    dev = _dev(valid_manifests, config, transcribed, rules) if valid_manifests else None
    if dev and (config.valid_cuts or not rules.validates_every_corpus):
        return train, dev

    longest = longest_valid * SAMPLE_RATE
    automatic = train.automatic & transcribed
    if rules.validates_every_corpus:
        parts = unvalidated(train, dev and dev.take(dev.samples <= longest))
        eligible = (train.samples <= longest) & ~automatic
        held_out, used = hold_out(train, [rows[eligible[rows]] for rows in parts])
    else:
        held_out, used = hold_out(train, _balanced_parts(train, balance), sparing=False)
    if automatic.any():  # So that mixing them in does not make the validation speakers known ones.
        held_out |= automatic & of_leaving_speakers(train, train.take(~automatic), held_out[~automatic])
    if transcribed and rules.skips_copies and used.any():  # `earful prepare` keeps every transcribed copy.
        copies = copies_of(list(train.take(used).ids), train_manifests)
        held_out |= np.array([id in copies for id in train.ids]) if copies else False
    if held_out.any():
        logger.info(
            "Without a dev split, %s, are held out of the training data. --valid-cuts names others.",
            train.take(held_out).describe(),
        )
    train, valid = train.take(~held_out), train.take(used)
    if not dev and not valid:
        if automatic.any():
            raise UserError(
                "Automatic transcripts are never scored against, and there are too few others to validate "
                "on. Add transcribed cuts to --train-cuts, or name some with --valid-cuts."
            )
        if (train.samples > longest).any():
            raise UserError(
                f"{describe_share(train, train.samples > longest)} are longer than --max-duration "
                f"{longest_valid:g}, which leaves too few. Raise it, or cut them into segments."
            )
        raise UserError(
            "One cut cannot serve for both training and validation, and no corpus or language has a second "
            "one to spare. Add audio, split it, or name other cuts with --valid-cuts."
        )
    if dev and valid:  # A table has one index, so both need one that spans all the manifests.
        both = read_cuts(train_manifests + valid_manifests)
        keys = np.concatenate([dev.numbers("id_key"), valid.numbers("id_key")])
        return train, both.take(among(both.numbers("id_key"), keys))
    return train, dev or valid


def _dev(manifests: list[Path], config: SplitConfig, transcribed: bool, rules: SplitRules) -> CutTable:
    dev = _candidates(manifests, "validation", transcribed, rules)
    if transcribed and dev.automatic.any():
        if dev.automatic.all() and config.valid_cuts:
            raise UserError("--valid-cuts has only automatic transcripts, which are never scored against.")
        logger.info(
            "Left out of validation for an automatic transcript: %s.", describe_share(dev, dev.automatic)
        )
        dev = dev.take(~dev.automatic)
    return _within_limits(dev, config, "validation")


def _balanced_parts(cuts: CutTable, balance: BalanceConfig | None) -> list[np.ndarray]:
    """The rows of each balanced group, or else all rows."""
    groups = Groups.chosen(cuts, balance).rows() if balance and balance.balances else ()
    return [rows for rows in groups if len(rows) > 1] or [np.arange(len(cuts))]


def _check_held_out(train: list[Path], valid: list[Path], config: SplitConfig, rules: SplitRules) -> None:
    """Against the validation manifests, and all dev and test manifests nearby that are not trained on."""
    suspects = [] if config.train_cuts else [path.name for path in train if is_named_as_held_out(path)]
    if suspects and rules.refuses_bad_splits:
        raise UserError(
            f"{some_of(suspects)} would be trained on, but by the name holds dev or test audio. Prepare the "
            "corpus again into a new --manifest-dir, or name the training manifests with --train-cuts."
        )
    folders = dict.fromkeys([config.manifest_dir, *(path.parent for path in train)])
    nearby = {path.resolve(): path for folder in folders for path in held_out_manifests(folder)}
    for path in [*train, *valid]:
        nearby.pop(path.resolve(), None)
    leaks = find_leaks(train, [*valid, *nearby.values()])
    if leaks and not rules.refuses_bad_splits:
        logger.warning("%s This run has trained on them, so publish no WER of theirs.", describe_leaks(leaks))
    elif leaks:
        raise UserError(
            f"{describe_leaks(leaks)} Give the training and the held-out manifests to one `earful prepare`, "
            "with a new --manifest-dir: it leaves those cuts out of training."
        )


def refuse_held_out_noise(noises: Sequence[Path], config: SplitConfig) -> None:
    """Babble is often made of a corpus's own speech."""
    leaks = find_leaks(noises, [*config.valid_cuts, *held_out_manifests(config.manifest_dir)])
    if leaks:
        raise UserError(f"{describe_leaks(leaks)} Give --noise-cuts without them.")


def _candidates(manifests: Sequence[Path], role: str, transcribed: bool, rules: SplitRules) -> CutTable:
    cuts = read_cuts(manifests)
    if not transcribed:
        return cuts
    kept = cuts.transcribed(f"for {role}", "Fine-tuning needs a transcribed corpus.", rules.skips_ignored)
    if len(kept) < len(cuts):
        logger.info("Transcripts cover %.1f%% of the audio for %s.", 100 * kept.seconds / cuts.seconds, role)
    return kept


def _within_limits(cuts: CutTable, config: SplitConfig, role: str) -> CutTable:
    kept = (cuts.samples >= config.min_keep_size) & (cuts.samples <= (config.max_keep_size or np.inf))
    limits = f"--min-keep-size {config.min_keep_size}"
    limits += f" and --max-keep-size {config.max_keep_size}" if config.max_keep_size else ""
    # A dev split that was only found gives way to held-out cuts.
    if not kept.any() and (role == "training" or config.valid_cuts):
        raise UserError(
            f"With {limits} no {role} cut is left: they have {cuts.samples.min()} to {cuts.samples.max()} "
            "samples. Widen the limits."
        )
    if not kept.all():
        logger.info("Left out of %s by %s: %s.", role, limits, describe_share(cuts, ~kept))
    return cuts.take(kept)


def _refuse_mostly_short(cuts: CutTable, config: SplitConfig) -> None:
    short = cuts.samples < config.min_keep_size
    if cuts.take(short).seconds > cuts.seconds / 2:
        raise UserError(
            f"Most of the training audio is in cuts of under {config.min_keep_size / SAMPLE_RATE:g} s, which "
            f"would be left out: {describe_share(cuts, short)}. Lower --min-keep-size to keep them. "
            "Any other value than the default is taken as your choice."
        )


def describe_share(cuts: CutTable, selected: np.ndarray) -> str:
    part = cuts.take(selected)
    return f"{part.describe()} ({part.seconds / cuts.seconds:.1%} of the audio)"
