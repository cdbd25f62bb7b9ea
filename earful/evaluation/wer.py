"""Which of a manifest's cuts can be scored, and a count of the others."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from earful.data.cuts import CutTable
from earful.data.manifest import Transcribed
from earful.errors import UserError, some_of
from earful.text.rule import is_ignored

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class References:
    cuts: CutTable
    left_out: dict[str, CutTable]  # By the reason.

    @classmethod
    def of(cls, cuts: CutTable, manifest: Path, remedy: str) -> Self:
        """An empty transcript is one too: words that are heard there are insertions."""
        kinds = cuts.numbers("transcript")
        reasons = {
            "no transcript": kinds == Transcribed.NO,
            "only a part of a supervision": kinds == Transcribed.CUT_THROUGH,
            "ignore_time_segment_in_scoring": np.array([is_ignored(text) for text in cuts.texts]),
        }
        kept = ~np.any(list(reasons.values()), axis=0)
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


_RESAMPLES, _COVERAGE = 1000, 0.95


def bootstrap_interval(errors: Sequence[float], totals: Sequence[float]) -> tuple[float, float] | None:
    """95%, of sum(errors) / sum(totals), by resampling the utterances. One utterance gives none."""
    if len(errors) < 2:
        return None
    rng, both = np.random.default_rng(0), np.array([errors, totals])
    sums = np.array([both[:, rng.integers(len(errors), size=len(errors))].sum(1) for _ in range(_RESAMPLES)])
    low, high = np.quantile(
        sums[:, 0] / np.where(sums[:, 1] > 0, sums[:, 1], 1), [(1 - _COVERAGE) / 2, (1 + _COVERAGE) / 2]
    )
    return float(low), float(high)
