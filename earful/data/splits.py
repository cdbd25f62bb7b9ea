"""Which cuts a run trains and validates on."""

import logging
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from earful.batch import FRAME_WINDOW, SAMPLE_RATE
from earful.config import Settings, setting
from earful.data.balance import BalanceConfig, Groups
from earful.data.cuts import CutTable, among, read_cuts
from earful.data.manifest import find_manifests
from earful.errors import UserError, some_of

logger = logging.getLogger(__name__)

SHORTEST_CLIP = 4 * FRAME_WINDOW  # Four frames: two to mask and contrast, and some context.
_HELD_OUT_SHARE = 0.03
_HELD_OUT_SECONDS, _LEAST_PER_GROUP = 15 * 60, 2 * 60


@dataclass(frozen=True)
class SplitConfig(Settings):
    """Data"""

    manifest_dir: Path = setting(
        Path("data/manifests"),
        "folder of *_cuts_train* and *_cuts_dev* manifests",
        needs=(
            "--train-cuts or --valid-cuts left out",
            lambda s: not (s.train_cuts and s.valid_cuts) or getattr(s, "enable_musan", None),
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


def read_splits(
    config: SplitConfig, transcribed: bool = False, balance: BalanceConfig | None = None
) -> tuple[CutTable, CutTable]:
    """Return the training and the validation cuts: all, or those with a transcript."""
    train_manifests, valid_manifests = split_manifests(config)
    logger.info("Manifests: %s.", some_of([path.name for path in train_manifests + valid_manifests], 8))
    if {path.name.startswith("sample_cuts_") for path in train_manifests} == {True, False}:
        logger.warning(
            "The synthetic sample is among the training data. Give your corpus a --manifest-dir of its own."
        )
    train = _within_limits(read_cuts(train_manifests), config, "training", transcribed)
    if not valid_manifests:
        return _hold_out(train, Groups.chosen(train, balance) if balance and balance.balances else None)
    valid = _within_limits(read_cuts(valid_manifests), config, "validation", transcribed)
    if shared := valid.ids[among(valid.numbers("id_key"), train.numbers("id_key"))]:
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


def _hold_out(cuts: CutTable, groups: Groups | None) -> tuple[CutTable, CutTable]:
    """From each group, if they are balanced."""
    if len(cuts) < 2:
        raise UserError("One cut cannot serve for both training and validation. Add audio, or split it.")
    parts = [rows for rows in groups.rows() if len(rows) > 1] if groups else []
    most = max(_HELD_OUT_SECONDS / max(1, len(parts)), _LEAST_PER_GROUP)
    held_out, used, wanted = np.zeros(len(cuts), bool), np.zeros(len(cuts), bool), 0.0
    for rows in parts or [np.ones(len(cuts), bool)]:
        part = cuts.take(rows)
        wanted += (seconds := min(_HELD_OUT_SHARE * part.seconds, most))
        held_out[rows] = chosen = _choose(part, seconds * SAMPLE_RATE)
        # A prolific speaker must not make every validation take hours.
        spared = part.take(chosen)
        chosen[chosen] = _first_groups(spared.numbers("id_key"), spared.samples, 2 * most * SAMPLE_RATE)
        used[rows] = chosen
    valid = cuts.take(held_out)
    logger.log(
        logging.WARNING if valid.seconds > 5 * wanted else logging.INFO,
        "There is no dev split, so %s, are held out of the training data. --valid-cuts names others.",
        valid.describe(),
    )
    return cuts.take(~held_out), cuts.take(used)


def _choose(cuts: CutTable, wanted: float) -> np.ndarray:
    """By hash, whatever the seed: whole speakers, or else whole recordings, or else single cuts."""
    groups = cuts.numbers("group_key")
    held_out = _first_groups(groups, cuts.samples, wanted, largest=2 * wanted)
    if cuts.samples[held_out].sum() >= wanted:
        return held_out
    keys, sizes = _sizes(groups, cuts.samples)  # Few groups are that small.
    if len(keys) == 1 or cuts.speakers.empty.all():
        return _first_groups(cuts.numbers("id_key"), cuts.samples, wanted, largest=cuts.samples.sum() / 2)
    sizes.sort()
    needed = min(int(np.searchsorted(sizes.cumsum(), wanted)), len(keys) - 2)
    return _first_groups(groups, cuts.samples, min(wanted, sizes[:-1].sum()), sizes[needed])


def _first_groups(
    keys: np.ndarray, samples: np.ndarray, wanted: float, largest: float = np.inf
) -> np.ndarray:
    """Select whole groups in the order of their keys, until they have `wanted` samples."""
    distinct, sizes = _sizes(keys, samples)
    eligible = sizes <= largest
    return among(keys, distinct[eligible][: np.searchsorted(sizes[eligible].cumsum(), wanted) + 1])


def _sizes(keys: np.ndarray, samples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct keys in order, and the samples of each."""
    order = keys.argsort()
    keys = keys[order]
    firsts = np.flatnonzero(np.concatenate([[True], keys[1:] != keys[:-1]]))
    return keys[firsts], np.add.reduceat(samples[order], firsts)
