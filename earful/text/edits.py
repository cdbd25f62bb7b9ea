"""The edits between two long sequences, in time and memory that grow linearly."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

_WINDOW = 2**17  # About 14 hours of words, or 2.5 of characters.


class Stretch(NamedTuple):
    said: range
    heard: range
    same: bool  # Otherwise it is all substitutions, all deletions or all insertions.


def stretches(said: Sequence[Hashable], heard: Sequence[Hashable]) -> Iterator[Stretch]:
    """An alignment with the fewest edits.

    Longer sequences than a window are aligned one window at a time, of which the first half is kept. That
    finds the fewest too, unless one of them lacks as much as half a window of the other.
    """
    from rapidfuzz.distance import Levenshtein  # Deferred: models must import where there is only torch.

    numbers: dict[Hashable, int] = {}
    first, second = ([numbers.setdefault(item, len(numbers)) for item in each] for each in (said, heard))
    i = j = 0
    while longer := max(len(first) - i, len(second) - j):
        share = min(1, _WINDOW / longer)
        windows = [each[at : at + round(share * (len(each) - at))] for each, at in ((first, i), (second, j))]
        room = longer * 2 if share == 1 else _WINDOW // 2  # In steps of the alignment.
        for edit in Levenshtein.opcodes(*windows, score_hint=64):
            spoken = min(edit.src_end - edit.src_start, room)
            written = min(edit.dest_end - edit.dest_start, room)
            yield Stretch(range(i, i + spoken), range(j, j + written), edit.tag == "equal")
            i, j, room = i + spoken, j + written, room - max(spoken, written)
            if not room:
                break


_KINDS = {"errors": "total", "substitutions": "sub", "deletions": "del", "insertions": "ins"}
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
