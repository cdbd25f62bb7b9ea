"""The edits between two long sequences, in time and memory that grow linearly."""

from collections.abc import Hashable, Iterator, Sequence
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
