"""Which cuts a run trains and validates on."""

import logging
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from earful.batch import FRAME_WINDOW, SAMPLE_RATE
from earful.config import Settings, setting
from earful.data.cuts import CutTable, read_cuts
from earful.data.manifest import find_manifests
from earful.errors import UserError, some_of

logger = logging.getLogger(__name__)

SHORTEST_CLIP = 4 * FRAME_WINDOW  # Four frames: two to mask and contrast, and some context.
_HELD_OUT_SHARE = 0.03
_HELD_OUT_SECONDS = 15 * 60


@dataclass(frozen=True)
class SplitConfig(Settings):
    """Data"""

    manifest_dir: Path = setting(
        Path("data/manifests"),
        "folder of *_cuts_train* and *_cuts_dev* manifests",
        needs=("--train-cuts or --valid-cuts left out", lambda s: not (s.train_cuts and s.valid_cuts)),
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


def split_manifests(config: SplitConfig) -> tuple[list[Path], list[Path]]:
    """The training manifests, and the validation manifests if there are any."""
    folder, split = config.manifest_dir, "train" if config.full_libri else "train-clean-100"
    train = list(config.train_cuts) or find_manifests(folder, split)
    if not train:
        others = [path.name for path in find_manifests(folder)]
        remedy = (
            f"Name one of {some_of(others)} with --train-cuts"
            if others
            else "Run ./prepare.sh or `earful prepare`"
        )
        raise UserError(f"{folder} has no manifest named *_cuts_{split}*.jsonl.gz. {remedy}.")
    return train, list(config.valid_cuts) or (find_manifests(folder, "dev") if folder.is_dir() else [])


def read_splits(config: SplitConfig, transcribed: bool = False) -> tuple[CutTable, CutTable]:
    """Return the training and the validation cuts: all, or those with a transcript."""
    train_manifests, valid_manifests = split_manifests(config)
    logger.info("Manifests: %s.", some_of([path.name for path in train_manifests + valid_manifests], 8))
    if {path.name.startswith("sample_cuts_") for path in train_manifests} == {True, False}:
        logger.warning(
            "The synthetic sample is among the training data. Give your corpus a --manifest-dir of its own."
        )
    train = _within_limits(read_cuts(train_manifests), config, "training", transcribed)
    if not valid_manifests:
        return _hold_out(train)
    valid = _within_limits(read_cuts(valid_manifests), config, "validation", transcribed)
    if shared := valid.ids[np.isin(valid.numbers("id_key"), train.numbers("id_key"))]:
        logger.warning("These validation cuts are also trained on: %s.", some_of(shared))
    return train, valid


def _within_limits(cuts: CutTable, config: SplitConfig, role: str, transcribed: bool) -> CutTable:
    if transcribed:
        cuts = cuts.transcribed(f"for {role}", "Fine-tuning needs a transcribed corpus.", with_text=True)
    kept = (cuts.samples >= config.min_keep_size) & (cuts.samples <= (config.max_keep_size or np.inf))
    limits = f"--min-keep-size {config.min_keep_size}"
    limits += f" and --max-keep-size {config.max_keep_size}" if config.max_keep_size else ""
    if not kept.any():
        raise UserError(
            f"With {limits} no {role} cut is left: they have {cuts.samples.min()} to {cuts.samples.max()} "
            "samples. Widen the limits."
        )
    if not kept.all():
        logger.info("Left out of %s by %s: %s.", role, limits, cuts.take(~kept).describe())
    return cuts.take(kept)


def _hold_out(cuts: CutTable) -> tuple[CutTable, CutTable]:
    """Choose by hash, whatever the seed: whole speakers, or else whole recordings, or else single cuts."""
    if len(cuts) < 2:
        raise UserError("One cut cannot serve for both training and validation. Add audio, or split it.")
    wanted = min(_HELD_OUT_SHARE * cuts.seconds, _HELD_OUT_SECONDS) * SAMPLE_RATE
    groups, ids = cuts.numbers("group_key"), cuts.numbers("id_key")
    held_out = _first_groups(groups, cuts.samples, wanted, largest=2 * wanted)
    if cuts.samples[held_out].sum() < wanted:  # Few groups are that small.
        keys, group_of_cut = np.unique(groups, return_inverse=True)
        if len(keys) > 1 and not cuts.speakers.empty.all():
            sizes = np.sort(np.bincount(group_of_cut, weights=cuts.samples))
            needed = min(int(np.searchsorted(sizes.cumsum(), wanted)), len(keys) - 2)
            held_out = _first_groups(groups, cuts.samples, min(wanted, sizes[:-1].sum()), sizes[needed])
        else:
            held_out = _first_groups(ids, cuts.samples, wanted, largest=cuts.samples.sum() / 2)
    train, valid = cuts.take(~held_out), cuts.take(held_out)
    logger.log(
        logging.WARNING if valid.seconds > 5 * wanted / SAMPLE_RATE else logging.INFO,
        "There is no dev split, so %s, are held out of the training data. --valid-cuts names others.",
        valid.describe(),
    )
    # A prolific speaker must not make every validation take hours.
    return train, valid.take(_first_groups(ids[held_out], valid.samples, 2 * _HELD_OUT_SECONDS * SAMPLE_RATE))


def _first_groups(
    keys: np.ndarray, samples: np.ndarray, wanted: float, largest: float = np.inf
) -> np.ndarray:
    """Select whole groups in the order of their keys, until they have `wanted` samples."""
    _, group_of_cut = np.unique(keys, return_inverse=True)
    sizes = np.bincount(group_of_cut, weights=samples)
    eligible = np.flatnonzero(sizes <= largest)
    return np.isin(group_of_cut, eligible[: np.searchsorted(sizes[eligible].cumsum(), wanted) + 1])
