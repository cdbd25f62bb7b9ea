"""A list's column of channels."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import soundfile

from earful.audio.reading import ALL_CHANNELS
from earful.errors import UserError

_NAMED = {
    **dict.fromkeys(["", "all", "both", "mix", "mono", "stereo", "average"], ALL_CHANNELS),
    **{"left": 0, "l": 0, "right": 1, "r": 1},
    **{letter: number for number, letter in enumerate("abcdefgh")},
}
_NUMBER = re.compile(r"(?:ch(?:annel)?[ _]?)?([0-9]{1,2})(?:[.,]0+)?")


def channels_of(listing: Path, cells: Sequence[str], files: Sequence[str]) -> list[int]:
    """For each row. A column that names no channels, such as those of a broadcaster, is not read."""
    cells = [cell.lower() for cell in cells]
    numbers = {cell: int(found[1]) for cell in set(cells) if (found := _NUMBER.fullmatch(cell))}
    unknown = set(cells) - numbers.keys() - _NAMED.keys()
    if 2 * len(unknown) > len(set(cells) - {""}):
        return [ALL_CHANNELS] * len(cells)
    if unknown:
        raise UserError(
            f"{listing} has the channel {min(unknown)}. Write 0 and 1, A and B, or left and right."
        )
    if numbers and 0 not in numbers.values():
        highest = max(numbers, key=numbers.__getitem__)
        if numbers[highest] < _count(files[cells.index(highest)]):
            raise UserError(
                f"The channels in {listing} may count from 0 or from 1. Write A for the first, B for the "
                "second, and so on."
            )
        numbers = {cell: number - 1 for cell, number in numbers.items()}
    channels = _NAMED | numbers
    return [channels[cell] for cell in cells]


def _count(file: str) -> int:
    with suppress(soundfile.LibsndfileError):
        return int(soundfile.info(file).channels)
    return 2
