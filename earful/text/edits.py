"""Edit distances between references and hypotheses, in time and memory that grow linearly.

The libraries are imported late, because the models must import on a machine that has only torch.
"""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

_WINDOW = 2**17  # About 14 hours of words, or 2.5 of characters.
_LARGEST_TABLE = 10**6  # kaldialign fills a table of reference × hypothesis cells.
_PIECE = 50
# Our names of the counts, and kaldialign's.
_WORD_ERRORS = {"errors": "total", "substitutions": "sub", "deletions": "del", "insertions": "ins"}
_OTHER_COUNTS = ("words", "character_errors", "characters", "letter_errors", "letters")


def count_errors(pairs: Iterable[tuple[str, str]]) -> dict[str, int]:
    """Totals over (reference, hypothesis) pairs. `characters` include spaces, and `letters` do not."""
    import kaldialign

    totals = dict.fromkeys([*_WORD_ERRORS, *_OTHER_COUNTS], 0)

    def add(refs: list[str], hyps: list[str], unit: str, errors: dict[str, str]) -> None:
        totals[unit] += len(refs)
        for ref_piece, hyp_piece in _pieces(refs, hyps):
            if ref_piece != hyp_piece:
                edits = kaldialign.edit_distance(ref_piece, hyp_piece)
                for ours, theirs in errors.items():
                    totals[ours] += edits[theirs]

    for ref, hyp in pairs:
        add(ref.split(), hyp.split(), "words", _WORD_ERRORS)
        add(list(ref), list(hyp), "characters", {"character_errors": "total"})
        add(list("".join(ref.split())), list("".join(hyp.split())), "letters", {"letter_errors": "total"})
    return totals


def aligned_errors(reference: str, hypothesis: str) -> str:
    """The words, with each error as (REFERENCE->HYPOTHESIS) and * for none."""
    import kaldialign

    pieces = _pieces(reference.split(), hypothesis.split())
    pairs = (pair for piece in pieces for pair in kaldialign.align(*piece, "*"))
    return " ".join(ref if ref == hyp else f"({ref}->{hyp})" for ref, hyp in pairs)


def _pieces(refs: list[str], hyps: list[str]) -> Iterator[tuple[list[str], list[str]]]:
    """Short ones, whose errors add up to those of the whole. An utterance stays whole, for Kaldi's counts."""
    if len(refs) * len(hyps) <= _LARGEST_TABLE:
        yield refs, hyps
        return
    for stretch in stretches(refs, hyps):
        for start in range(0, max(len(stretch.ref), len(stretch.hyp)), _PIECE):
            ref = stretch.ref[start : start + _PIECE]
            hyp = stretch.hyp[start : start + _PIECE]
            yield refs[ref.start : ref.stop], hyps[hyp.start : hyp.stop]


class Stretch(NamedTuple):
    """Places in the reference, and those in the hypothesis that are aligned with them."""

    ref: range
    hyp: range
    same: bool  # Otherwise it is all substitutions, all deletions or all insertions.


def stretches(reference: Sequence[Hashable], hypothesis: Sequence[Hashable]) -> Iterator[Stretch]:
    """An alignment with the fewest edits.

    Longer sequences than a window are aligned one window at a time, of which the first half is kept. That
    finds the fewest too, unless one of them lacks as much as half a window of the other.
    """
    from rapidfuzz.distance import Levenshtein

    numbers: dict[Hashable, int] = {}
    refs = [numbers.setdefault(item, len(numbers)) for item in reference]
    hyps = [numbers.setdefault(item, len(numbers)) for item in hypothesis]
    i = j = 0
    while i < len(refs) or j < len(hyps):
        remaining = max(len(refs) - i, len(hyps) - j)
        share = min(1, _WINDOW / remaining)
        ref_window = refs[i : i + round(share * (len(refs) - i))]
        hyp_window = hyps[j : j + round(share * (len(hyps) - j))]
        room = remaining * 2 if share == 1 else _WINDOW // 2  # In steps of the alignment.
        for edit in Levenshtein.opcodes(ref_window, hyp_window, score_hint=64):
            ref_length = min(edit.src_end - edit.src_start, room)
            hyp_length = min(edit.dest_end - edit.dest_start, room)
            yield Stretch(range(i, i + ref_length), range(j, j + hyp_length), edit.tag == "equal")
            i += ref_length
            j += hyp_length
            room -= max(ref_length, hyp_length)
            if not room:
                break
