"""The means of the micro-batches' statistics, between log lines and over ranks."""

from collections.abc import Iterable

import numpy as np

from earful.batch import Statistics
from earful.runtime.world import World

Sums = dict[str, tuple[np.ndarray, float]]  # `Statistics`, on the host


class MetricAccumulator:
    """Sums that stay on the device until they are logged."""

    def __init__(self) -> None:
        self._sums: Statistics = {}

    def add(self, batches: Iterable[Statistics]) -> None:
        for statistics in batches:
            for name, (total, count) in statistics.items():
                earlier_total, earlier_count = self._sums.get(name, (0, 0))
                self._sums[name] = (total.double() + earlier_total, count + earlier_count)

    def take_means(self, world: World) -> dict[str, np.ndarray]:
        """The means over all ranks since the last call. Every rank must call it."""
        return means_of(self.take_sums(world))

    def take_sums(self, world: World) -> list[Sums]:
        """Each rank's, likewise."""
        mine = {name: (total.cpu().numpy(), count) for name, (total, count) in self._sums.items()}
        self._sums = {}
        return world.gather(mine)


def means_of(sums: Iterable[Sums]) -> dict[str, np.ndarray]:
    parts: dict[str, list[tuple[np.ndarray, float]]] = {}
    for each in sums:
        for name, part in each.items():
            parts.setdefault(name, []).append(part)
    return {
        name: np.sum([total for total, _ in pairs], axis=0) / max(1, sum(count for _, count in pairs))
        for name, pairs in parts.items()
    }
