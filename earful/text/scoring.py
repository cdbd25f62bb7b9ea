"""Word and character errors."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from earful.text.edits import stretches

_KINDS = {"errors": "total", "substitutions": "sub", "deletions": "del", "insertions": "ins"}
_RESAMPLES, _COVERAGE = 1000, 0.95
_LARGEST_TABLE, _PIECE = 10**6, 50  # For kaldialign, which fills one of said × heard cells.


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
            for piece in _pieces(said, heard):
                if piece[0] == piece[1]:
                    continue
                edits = kaldialign.edit_distance(*piece)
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

    pieces = _pieces(reference.split(), hypothesis.split())
    pairs = (pair for piece in pieces for pair in kaldialign.align(*piece, "*"))
    return " ".join(said if said == heard else f"({said}->{heard})" for said, heard in pairs)


def _pieces(said: list[str], heard: list[str]) -> Iterator[tuple[list[str], list[str]]]:
    """Short ones, whose errors add up to those of the whole. An utterance stays whole, for Kaldi's counts."""
    if len(said) * len(heard) <= _LARGEST_TABLE:
        yield said, heard
        return
    for spoken, written, _ in stretches(said, heard):
        for start in range(0, max(len(spoken), len(written)), _PIECE):
            first, second = (places[start : start + _PIECE] for places in (spoken, written))
            yield said[first.start : first.stop], heard[second.start : second.stop]
