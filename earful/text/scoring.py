"""Word and character errors."""

from collections.abc import Iterable, Sequence

import numpy as np

_KINDS = {"errors": "total", "substitutions": "sub", "deletions": "del", "insertions": "ins"}
_RESAMPLES, _COVERAGE = 1000, 0.95


def count_errors(pairs: Iterable[tuple[str, str]]) -> dict[str, int]:
    """Totals over (reference, hypothesis) pairs. `characters` include spaces, and `letters` do not."""
    import kaldialign  # Deferred: models must import on a machine that has only torch.

    totals = dict.fromkeys(
        [*_KINDS, "words", "character_errors", "characters", "letter_errors", "letters"], 0
    )
    for pair in pairs:
        words, characters = ([split(text) for text in pair] for split in (str.split, list))
        letters = [list("".join(each)) for each in words]
        for unit, (said, heard) in (("word", words), ("character", characters), ("letter", letters)):
            totals[f"{unit}s"] += len(said)
            if said != heard:
                edits = kaldialign.edit_distance(said, heard)
                for ours, theirs in (_KINDS if unit == "word" else {f"{unit}_errors": "total"}).items():
                    totals[ours] += edits[theirs]
    return totals


def bootstrap_interval(errors: Sequence[float], totals: Sequence[float]) -> tuple[float, float] | None:
    """95%, of sum(errors) / sum(totals), by resampling the utterances. One utterance gives none."""
    if len(errors) < 2:
        return None
    rng, both = np.random.default_rng(0), np.array([errors, totals])
    sums = np.array([both[:, rng.integers(len(errors), size=len(errors))].sum(1) for _ in range(_RESAMPLES)])
    low, high = np.quantile(
        sums[:, 0] / np.where(sums[:, 1] > 0, sums[:, 1], 1), [(1 - _COVERAGE) / 2, (1 + _COVERAGE) / 2]
    )
    return float(low), float(high)


def aligned_errors(reference: str, hypothesis: str) -> str:
    """The words, with each error as (REFERENCE->HYPOTHESIS) and * for none."""
    import kaldialign

    pairs: Sequence[tuple[str, str]] = kaldialign.align(reference.split(), hypothesis.split(), "*")
    return " ".join(said if said == heard else f"({said}->{heard})" for said, heard in pairs)
