"""What a training command asks for."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from earful.config.run import Run
from earful.experiment.checkpoint import Checkpoint

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Job:
    run: Run
    defaults: Run  # The same without its flags, as it was when the run began.
    situation: frozenset[str]  # What those were the defaults for.
    sizes_itself: bool  # Then --max-duration is still to be chosen, on the GPU.
    began_with: Mapping[str, Any]  # If the run has begun, what its checkpoint says about its data.

    def with_max_duration(self, seconds: float) -> Self:
        """And with the accumulation that follows from it."""
        loop = self.run.loop
        if loop.update_duration and "accum_grad" not in loop.typed:
            loop = replace(loop, accum_grad=_accumulation(loop.update_duration, loop.world_size * seconds))
        run = replace(self.run, loop=loop, plan=replace(self.run.plan, max_duration=seconds))
        if (published := self.defaults.loop.update_duration) and run.audio_per_update < published / 4:
            logger.warning(
                f"An update holds at most {run.audio_per_update:g} s of audio, where the published run has "
                f"{published:g} s. With so little the preset's learning rate may diverge or collapse: "
                f"--update-duration {published:g} restores it."
            )
        return replace(self, run=run, sizes_itself=False)

    def to_checkpoint(self) -> Checkpoint:
        defaults = {"situation": sorted(self.situation), "settings": self.defaults.to_values()}
        return {"settings": self.run.to_values(), "defaults": defaults}


def _accumulation(wanted: float, per_round: float) -> int:
    accum = max(1, round(wanted / per_round))
    if abs(accum * per_round - wanted) > 0.1 * wanted:
        logger.warning(
            f"An update holds up to {accum * per_round:g} s of audio, not the {wanted:g} s of "
            "--update-duration: it is a multiple of --world-size × --max-duration."
        )
    return accum
