"""A run's corpora or languages: their shares of an epoch, and of the validation metrics."""

import hashlib
import logging

import numpy as np

from earful.batch import SAMPLE_RATE
from earful.data.balance import BalanceConfig, Groups
from earful.data.loader import Loader
from earful.data.plan import Balance, Plan
from earful.errors import some_of
from earful.experiment.checkpoint import Data

logger = logging.getLogger(__name__)

_MANY_REPEATS = 50


def assign_groups(train: Loader, valid: Loader, config: BalanceConfig) -> Data:
    """Returns an entry for the checkpoint's `data`, if the plan depends on the groups."""
    groups = Groups.chosen(train.cuts, config)
    validated = Groups.of(valid.cuts, groups.by)
    train.groups = groups if len(groups) > 1 else None
    valid.groups = validated if len(validated) > 1 else None
    shares = groups.shares(config)
    if shares is None:
        return {}
    train.balance = Balance(groups, shares)
    by_name = dict(zip(groups.names, shares, strict=True))
    if unseen := [name for name in groups.names if name not in validated.names]:
        logger.info("Validation has no metrics of their own for %s.", some_of(unseen, 10))
    weights = np.array([by_name.get(name, 0) for name in validated.names])
    if valid.groups and weights.any():
        valid.balance = Balance(validated, weights / weights.sum())
    identity = hashlib.sha256(groups.of_cut.astype("<i4").data).hexdigest()[:16]
    return {"groups": {"identity": identity, "description": f"{len(groups)}, by {groups.by}"}}


def describe_groups(train: Loader, plan: Plan) -> None:
    """From the plan itself, so crops count with their own length."""
    groups = train.groups
    if groups is None:
        return
    of_row = groups.of_cut[plan.rows]
    samples = np.minimum(train.config.batch_lengths(train.lengths), train.cuts.samples)[plan.rows]
    hours = np.bincount(of_row, samples) / SAMPLE_RATE / 3600
    repeats = np.bincount(of_row) / np.bincount(groups.of_cut)
    width = max(map(len, [groups.by, *groups.names]))
    lines = [f"{groups.by.title():<{width}}       Hours   Per epoch   Share   Repeats"]
    lines += [
        f"{name:<{width}}{groups.hours[n]:12,.2f}{hours[n]:12,.2f}"
        f"{hours[n] / hours.sum():8.1%}{repeats[n]:10,.2f}"
        for n, name in enumerate(groups.names)
    ]
    logger.info("  %s", "\n  ".join(lines))
    if often := [name for name, count in zip(groups.names, repeats, strict=True) if count > _MANY_REPEATS]:
        logger.warning(
            f"Each epoch repeats {some_of(often)} over {_MANY_REPEATS} times, so the model may learn it by "
            "heart. Lower its --corpus-weight, or raise --corpus-temperature."
        )
