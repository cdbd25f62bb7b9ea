"""Which cuts tune the weights that score which others, so that none does both."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from earful.data.cuts import CutTable
from earful.data.leaks import HeldOut
from earful.data.manifest import read_manifest_cuts
from earful.errors import UserError


class Fold(NamedTuple):
    scored: CutTable
    tuned_on: CutTable


def choose_folds(cuts: CutTable, manifest: Path, dev: CutTable, dev_manifest: Path) -> list[Fold]:
    """One, if they have no audio in common. Otherwise each half of the speakers is tuned without its own."""

    def repeats(scored: CutTable) -> np.ndarray:
        """For each dev cut, whether it has audio of these."""
        ids = set(scored.ids)
        held_out = HeldOut(cut for cut in read_manifest_cuts(manifest) if cut.id in ids)
        found = {cut.id for cut in read_manifest_cuts(dev_manifest) if held_out.repeated_by(cut)}
        return np.array([id in found for id in dev.ids])

    if not (shared := repeats(cuts)).any():
        return [Fold(cuts, dev)]
    for key in ("group_key", "id_key"):  # The cuts of a single speaker are halved one by one.
        first = _first_half(cuts.numbers(key), cuts.samples)
        if first.all():
            continue
        folds = []
        for half in (cuts.take(first), cuts.take(~first)):
            barred = repeats(half) | np.isin(dev.numbers(key), half.numbers(key))
            folds.append(Fold(half, dev.take(~barred)))
        if all(any(fold.tuned_on.texts) for fold in folds):
            return folds
    if any(dev.texts[~shared]):
        return [Fold(cuts, dev.take(~shared))]
    raise UserError(
        "--tune-on has only cuts that are also scored, and too few to score one half with the weights of the "
        "other. Tune on other cuts, or leave the flag out."
    )


def _first_half(keys: np.ndarray, samples: np.ndarray) -> np.ndarray:
    """The longest group first, each goes to the half that has less audio."""
    _, of_cut = np.unique(keys, return_inverse=True)
    lengths = np.bincount(of_cut, samples)
    is_first, lead = np.zeros(len(lengths), bool), 0.0
    for group in np.argsort(-lengths, kind="stable"):
        is_first[group] = lead <= 0
        lead += lengths[group] if is_first[group] else -lengths[group]
    return is_first[of_cut]
