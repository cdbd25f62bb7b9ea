"""What every search returns."""

from typing import NamedTuple


class Emission(NamedTuple):
    token: int
    frame: int
    frames: int  # For which it lasts.
    log_probability: float  # In its best frame.


def tokens_of(emissions: list[Emission]) -> list[int]:
    return [emission.token for emission in emissions]
