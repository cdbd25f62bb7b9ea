"""Word and character error rates: which cuts are scored, the totals, and their confidence interval."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from earful.data.balance import Groups
from earful.data.cuts import CutTable
from earful.data.manifest import Transcribed
from earful.errors import UserError, some_of
from earful.text.rule import is_ignored

logger = logging.getLogger(__name__)

_RESAMPLES, _COVERAGE = 1000, 0.95


@dataclass(frozen=True)
class References:
    cuts: CutTable
    left_out: dict[str, CutTable]  # By the reason.

    @classmethod
    def of(cls, cuts: CutTable, manifest: Path, remedy: str, scored: bool = True) -> Self:
        """An empty transcript is one too: a hypothesis's words there are insertions.

        Automatic transcripts stay only if they are not to be `scored` against.
        """
        kinds = cuts.numbers("transcript")
        reasons = {
            "no transcript": kinds == Transcribed.NO,
            "only a part of a supervision": kinds == Transcribed.CUT_THROUGH,
            "an automatic transcript": cuts.automatic & scored,
            "ignore_time_segment_in_scoring": np.array([is_ignored(text) for text in cuts.texts]),
        }
        kept = ~np.any(list(reasons.values()), axis=0)
        if not kept.any() and scored and cuts.automatic.any():
            raise UserError(f"{manifest} has only automatic transcripts, which are never scored against.")
        if not kept.any():
            raise UserError(f"There are no transcripts in {manifest}. {remedy}")
        left_out = {reason: cuts.take(found) for reason, found in reasons.items() if found.any()}
        for reason, lost in left_out.items():
            logger.warning(f"These cuts in {manifest} have {reason}, and are left out: {some_of(lost.ids)}.")
        return cls(cuts.take(kept), left_out)

    def count_left_out(self) -> dict[str, Any]:
        def size(*tables: CutTable) -> dict[str, float]:
            return {"cuts": sum(map(len, tables)), "seconds": round(sum(each.seconds for each in tables), 2)}

        reasons = {reason: size(cuts) for reason, cuts in self.left_out.items()}
        return size(*self.left_out.values()) | {"reasons": reasons}


def error_rates(counts: Mapping[str, dict[str, int]], cuts: CutTable) -> dict[str, Any]:
    """The totals and rates of these cuts. `counts` has the result of `count_errors` for each id."""
    rows = [counts[id] for id in cuts.ids]
    totals = {name: sum(row[name] for row in rows) for name in rows[0]}
    return {
        "wer": totals["errors"] / totals["words"],
        "wer_interval": bootstrap_interval([row["errors"] for row in rows], [row["words"] for row in rows]),
        "cer": totals["character_errors"] / totals["characters"],
        "cer_without_spaces": totals["letter_errors"] / totals["letters"],
        **totals,
        "utterances": len(cuts),
    }


def by_language(counts: Mapping[str, dict[str, int]], cuts: CutTable) -> dict[str, CutTable]:
    """The cuts of each language that has words to score. Empty unless there are several languages."""
    groups = Groups.of(cuts, "language")
    if len(groups) < 2:
        return {}
    return {
        name: cuts.take(rows)
        for name, rows in zip(groups.names, groups.rows(), strict=True)
        if any(counts[id]["words"] for id in cuts.ids[rows])
    }


def bootstrap_interval(errors: Sequence[float], totals: Sequence[float]) -> tuple[float, float] | None:
    """95%, of sum(errors) / sum(totals), by resampling the utterances. One utterance gives none."""
    if len(errors) < 2:
        return None
    rng = np.random.default_rng(0)
    both = np.array([errors, totals])
    sums = np.array([both[:, rng.integers(len(errors), size=len(errors))].sum(1) for _ in range(_RESAMPLES)])
    rates = sums[:, 0] / np.where(sums[:, 1] > 0, sums[:, 1], 1)
    low, high = np.quantile(rates, [(1 - _COVERAGE) / 2, (1 + _COVERAGE) / 2])
    return float(low), float(high)
