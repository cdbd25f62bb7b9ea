"""Taking validation cuts from the training data, for each corpus or language that has no dev split."""

from collections.abc import Sequence

import numpy as np

from earful.batch import SAMPLE_RATE
from earful.data.cuts import CutTable, among

_HELD_OUT_SHARE = 0.03
_HELD_OUT_SECONDS, _LEAST_PER_PART = 15 * 60, 2 * 60
# Whole speakers may cost this much. A "speaker" with more audio may well be a language or a whole corpus.
_COSTLIEST_SHARE, _COSTLIEST_SECONDS = 0.25, 3600


def unvalidated(train: CutTable, dev: CutTable | None) -> list[np.ndarray]:
    """The training rows of each corpus, or language of a corpus, that `dev` does not stand for.

    Dev cuts without a language stand for every language, and those of a corpus that is not trained on for
    every corpus.
    """
    parts = _rows_by_origin(train)
    corpora = {corpus for corpus, _ in parts}
    validated = list(_rows_by_origin(dev)) if dev else []

    def is_validated(corpus: str, language: str) -> bool:
        languages = {theirs for source, theirs in validated if source == corpus or source not in corpora}
        return bool(languages) and (not language or language in languages or "" in languages)

    return [rows for origin, rows in parts.items() if not is_validated(*origin)]


def hold_out(
    cuts: CutTable, parts: Sequence[np.ndarray], sparing: bool = True, share: float = _HELD_OUT_SHARE
) -> tuple[np.ndarray, np.ndarray]:
    """Two masks: the cuts that leave training, and those of them that validate.

    Each of `parts` lists rows, and keeps some of them for training. If `sparing`, it keeps most of its audio.
    """
    parts = [rows for rows in parts if len(rows) > 1]
    most = max(_HELD_OUT_SECONDS / max(1, len(parts)), _LEAST_PER_PART)
    held_out = np.zeros(len(cuts), bool)
    used = np.zeros(len(cuts), bool)
    for rows in parts:
        part = cuts.take(rows)
        wanted = min(share * part.seconds, most) * SAMPLE_RATE
        chosen = _choose_speakers(part, wanted)
        costliest = min(_COSTLIEST_SHARE * part.seconds, _COSTLIEST_SECONDS)
        if chosen is None or (sparing and part.take(chosen).seconds > costliest):
            chosen = _choose_cuts(part, wanted, sparing)
        held_out[rows] = chosen
        # A prolific speaker must not make every validation take hours.
        spared = part.take(chosen)
        chosen[chosen] = _first_groups(spared.numbers("id_key"), spared.samples, 2 * most * SAMPLE_RATE)
        used[rows] = chosen
    return held_out, used


def of_leaving_speakers(
    everything: CutTable, cuts: CutTable, leaving: np.ndarray, share: float = _COSTLIEST_SHARE
) -> np.ndarray:
    """The mask of `everything` for the speakers whose `cuts` are all `leaving`.

    It is empty if they have more than this share of the audio, since such a "speaker" is a corpus.
    """
    keys = cuts.numbers("group_key")
    theirs = among(everything.numbers("group_key"), np.setdiff1d(keys[leaving], keys[~leaving]))
    return theirs & (everything.take(theirs).seconds <= share * everything.seconds)


def _rows_by_origin(cuts: CutTable) -> dict[tuple[str, str], np.ndarray]:
    """(corpus, language) -> rows"""
    origins = cuts.index.value("origins")
    of_cut = cuts.numbers("origin")
    order = of_cut.argsort(kind="stable")
    found: dict[tuple[str, str], np.ndarray] = {}
    for number, rows in enumerate(np.split(order, np.bincount(of_cut).cumsum()[:-1])):
        if len(rows):
            origin = origins["corpus"][number].casefold(), origins["language"][number].casefold()
            found[origin] = np.union1d(found[origin], rows) if origin in found else rows
    return found


def _choose_speakers(cuts: CutTable, wanted: float) -> np.ndarray | None:
    """By hash, whatever the seed: whole speakers, or else whole recordings. `None` if neither will do."""
    groups = cuts.numbers("group_key")
    held_out = _first_groups(groups, cuts.samples, wanted, largest=2 * wanted)
    if cuts.samples[held_out].sum() >= wanted:
        return held_out
    keys, sizes = _sizes(groups, cuts.samples)  # Few groups are that small.
    if len(keys) == 1 or cuts.speakers.empty.all():
        return None
    sizes.sort()
    needed = min(int(np.searchsorted(sizes.cumsum(), wanted)), len(keys) - 2)
    return _first_groups(groups, cuts.samples, min(wanted, sizes[:-1].sum()), sizes[needed])


def _choose_cuts(cuts: CutTable, wanted: float, sparing: bool) -> np.ndarray:
    total = cuts.samples.sum()
    largest = max(_COSTLIEST_SHARE * total, cuts.samples.min()) if sparing else total / 2
    return _first_groups(cuts.numbers("id_key"), cuts.samples, wanted, largest)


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
