"""A pass over the validation cuts, with the same crops and masks whatever the seed and the ranks."""

from collections.abc import Callable
from itertools import chain
from typing import NamedTuple

import numpy as np

from earful.data.loader import Loader
from earful.experiment.metrics import of_group
from earful.progress import Progress
from earful.training.accumulator import MetricAccumulator, Sums, means_of
from earful.training.step import Stepper


class Validation(NamedTuple):
    metrics: dict[str, float]  # Empty if no cut could be read.
    unreadable: dict[str, str]


def validate(
    loader: Loader, stepper: Stepper, progress: Progress, asked_to_stop: Callable[[], bool]
) -> Validation | None:
    """`None` on a stop. Every rank must call it."""
    world, unreadable, sums = stepper.world, dict[str, str](), dict[str, list[Sums]]()
    for group, plan in loader.plans_by_group().items():
        accumulator = MetricAccumulator()
        for share in loader.shares(plan, world.rank, world.size):
            if asked_to_stop():
                return None
            accumulator.add(
                stepper.evaluate(batch, progress) for batch in share.batches if batch.targets.count
            )
            unreadable |= share.unreadable
        sums[group] = accumulator.take_sums(world)
    by_group = {group: means for group, each in sums.items() if (means := means_of(each))}
    if not by_group:
        return Validation({}, unreadable)
    means = _weighted(by_group, loader) or means_of(chain.from_iterable(sums.values()))
    metrics = stepper.objective.metrics(means, progress)
    for group, means in by_group.items() if loader.groups else ():
        metrics |= of_group(group, stepper.objective.metrics(means, progress))
    return Validation(metrics, unreadable)


def _weighted(by_group: dict[str, dict[str, np.ndarray]], loader: Loader) -> dict[str, np.ndarray]:
    """If the run is balanced, each group counts as it does in training, however large its dev split is."""
    balance, parts = loader.balance, list[Sums]()
    shares = dict(zip(balance.groups.names, balance.shares, strict=True)) if balance else {}
    total = sum(shares.get(group, 0) for group in by_group)
    for group, means in by_group.items() if total else ():
        weight = shares[group] / total
        parts.append({name: (weight * mean, weight) for name, mean in means.items()})
    return means_of(parts)
