"""Values that change as training goes on, and random decisions made on the host.

The modules of one part of a model, such as a layer, register theirs in its `Schedules`. Before each pass,
all of them are evaluated or drawn into one `PassState`, in which the modules look up their entries. So a
compiled graph holds no random draw and no value that changes.
"""

from bisect import bisect_right
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from earful.layers.dropout import chance
from earful.layers.graph import Number, to_device
from earful.progress import ForwardContext, Progress
from earful.settings import Settings, setting

# A constant, or the corners {time: value} of a piecewise-linear function.
Scheduled = float | dict[float, float]
Gate = bool | Tensor  # Whether a regulariser acts. A graph computes both outcomes, and selects with a tensor.


@dataclass(frozen=True)
class RegulariserConfig(Settings):
    ref_duration: float = setting(600.0, "seconds of audio per unit of the regularisers' schedules", above=0)
    regularisers: bool = setting(
        True,
        "skip branches, mask channels and alter gradients as published; 0 leaves only dropout, and starts "
        "from larger weights",
    )


class Entry(NamedTuple):
    place: int
    costly: bool = False


class PassState(NamedTuple):
    """One pass's values and decisions. With the defaults, as in evaluation, nothing acts."""

    numbers: np.ndarray | Tensor | None = None  # The weight of the loss, then the entries' values.
    kept: Tensor | None = None  # (rows, skips): 0 where a row skips, otherwise 1.
    noise: Tensor | None = None  # (rows, 1, channels), uniform: for dropout that is shared over time.
    costly: bool = False  # Whether any costly regulariser acts. It picks one of the part's two graphs.

    @property
    def loss_weight(self) -> Number:
        return self.value(Entry(0))

    def value(self, entry: Entry | float) -> Number:
        if not isinstance(entry, Entry):
            return entry
        assert self.numbers is not None
        number = self.numbers[entry.place]
        return number if isinstance(number, Tensor) else float(number)

    def acts(self, chance: Entry | None) -> Gate:
        if chance is None or self.numbers is None or (chance.costly and not self.costly):
            return False
        return self.value(chance) > 0

    def kept_rows(self, skip: int | None, like: Tensor) -> Tensor | None:
        """A factor for each row of `like`. `None` keeps them all."""
        if skip is None or self.kept is None:
            return None
        return self.kept[:, skip].view(-1, *[1] * (like.dim() - 1)).to(like.dtype)

    def dropout(self, x: Tensor, first_channel: int | None, rate: Entry | float) -> Tensor:
        if first_channel is None or self.noise is None:
            return x
        p = self.value(rate)
        return x * ((self.noise.narrow(2, first_channel, x.size(2)) >= p) / (1 - p)).to(x.dtype)


class Schedules:
    """With `together`, costly regularisers act in the same passes, which leaves most passes free of them.

    One draw, with the largest of their probabilities p, admits them. One of probability q then acts with q/p.
    """

    def __init__(self, config: RegulariserConfig, together: bool = False) -> None:
        self.ref_duration = config.ref_duration
        self.regularises = config.regularisers
        self._together = together
        self._entries: list[tuple[str, Scheduled]] = []  # Drawn for in this order.
        self._skips = self._channels = 0

    def value(self, value: Scheduled) -> Entry | float:
        return self._register("value", value) if isinstance(value, dict) else value

    def chance(self, probability: Scheduled, costly: bool = False) -> Entry | None:
        """One decision per pass."""
        return self._register("costly" if costly else "cheap", probability) if self.regularises else None

    def skip(self, probability: Scheduled) -> int | None:
        """One decision per row."""
        if not (self.regularises and probability):
            return None
        self._register("skip", probability)
        self._skips += 1
        return self._skips - 1

    def dropout(self, channels: int, rate: Scheduled) -> tuple[int | None, Entry | float]:
        """One decision per row and channel. Returns the arguments for `PassState.dropout`."""
        if not rate:
            return None, 0
        self._channels += channels
        return self._channels - channels, self.value(rate)

    def current(self, value: Scheduled, progress: Progress) -> float:
        if not isinstance(value, dict):
            return value
        time = progress.audio_seconds / self.ref_duration
        times = list(value)
        passed = bisect_right(times, time)
        if passed in (0, len(times)):
            return value[times[max(0, passed - 1)]]
        before, after = times[passed - 1 : passed + 1]
        return value[before] + (value[after] - value[before]) / (after - before) * (time - before)

    def draw(self, x: Tensor, training: bool, context: ForwardContext) -> PassState:
        """The values and decisions for one pass over the rows of `x`."""
        if not training:
            return PassState()
        entries = [(kind, self.current(value, context.progress)) for kind, value in self._entries]
        admitted = self._admit([value for kind, value in entries if kind == "costly"], context.costliest)
        draws_of = {"value": 0, "cheap": 1, "costly": 1, "skip": len(x)}
        counts = [draws_of[kind] for kind, _ in entries]
        draws = torch.rand(sum(counts), device="cpu").numpy()
        numbers = [context.loss_weight]
        kept = []
        costly = False
        drawn = 0
        for (kind, value), count in zip(entries, counts, strict=True):
            if kind == "skip":
                kept.append(draws[drawn : drawn + count] >= value)
            elif kind != "value":
                value = float(draws[drawn] < (admitted if kind == "costly" else 1) * value)
                costly |= kind == "costly" and value > 0
            numbers.append(value)
            drawn += count
        return PassState(
            np.array(numbers),
            to_device(np.stack(kept, axis=1, dtype=np.float32), x.device) if kept else None,
            torch.rand(len(x), 1, self._channels, device=x.device) if self._channels else None,
            costly,
        )

    def _admit(self, probabilities: list[float], costliest: bool | None) -> float:
        """The factor on the costly probabilities in this pass."""
        if costliest is not None:
            return np.inf if costliest else 0
        if not (self._together and probabilities):
            return 1
        return chance(max(probabilities)) / max(probabilities)

    def _register(self, kind: str, value: Scheduled) -> Entry:
        self._entries.append((kind, value))
        return Entry(len(self._entries), kind == "costly")
