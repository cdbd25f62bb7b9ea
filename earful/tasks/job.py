"""What a training command asks for."""

import logging
import subprocess
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import torch

from earful import __version__
from earful.config.files import as_toml
from earful.config.layers import Defaults
from earful.config.run import RunConfig
from earful.config.tags import CONTINUED
from earful.experiment.checkpoint import Data, Header
from earful.settings import AUTO, Values, plain

logger = logging.getLogger(__name__)

# These say what one command is to do, and are no part of the run.
FOR_ONE_START = ("start_epoch", "start_batch", "dry_run", "print_diagnostics", "sanity_check")


@dataclass(frozen=True)
class Job:
    """The resolved settings, before any model or loader exists. Each rank builds its `Task` from this."""

    run: RunConfig
    defaults: Defaults  # As they were when the run began.
    sizes_itself: bool  # Then --max-duration is still to be chosen, on the GPU.
    fills_update: bool  # Then --accum-grad follows from --max-duration.
    resumed_data: Data  # If the run has begun, what its checkpoint says about its data.

    def with_max_duration(self, seconds: float) -> Self:
        """And with the accumulation that follows from it."""
        loop = self.run.loop
        if loop.update_duration and self.fills_update:
            loop = replace(loop, accum_grad=_accumulation(loop.update_duration, loop.world_size * seconds))
        run = replace(self.run, loop=loop, plan=replace(self.run.plan, max_duration=seconds))
        published = self.defaults.values["update_duration"]
        has_own_rate = run.model.optimizer.typed & {"lr", "base_lr"} or CONTINUED in self.defaults.tags
        if published and not has_own_rate and run.audio_per_update < published / 4:
            logger.warning(
                f"An update holds at most {run.audio_per_update:g} s of audio, where the published run has "
                f"{published:g} s. With so little the preset's learning rate may diverge or collapse: "
                f"--update-duration {published:g} restores it."
            )
        return replace(self, run=run, sizes_itself=False)

    def to_checkpoint(self) -> Header:
        settings = self.run.to_values()
        defaults = {name: plain(self.defaults.values[name]) for name in settings}
        return {
            "settings": settings,
            "data": self.resumed_data,
            "defaults": {"tags": sorted(self.defaults.tags), "settings": defaults},
        }

    def to_config(self, run: RunConfig) -> str:
        """The config.toml that repeats `run`, which is this job's with what the data and the GPU settled."""
        values = run.to_values()
        for name in (*FOR_ONE_START, "nominal_max_duration"):
            values[name] = self.defaults.values[name]
        if self.fills_update:  # So that a repeat on more GPUs keeps the size of the update.
            values["accum_grad"] = AUTO
        sections: dict[str, Values] = {}
        for part in run.parts():
            own = {name: values.pop(name) for name in part.rules() if name in values}
            heading = (type(part).__doc__ or type(part).__name__).splitlines()[0]
            sections.setdefault(heading, {}).update(own)
        return as_toml(sections, _versions())


def _accumulation(wanted: float, per_round: float) -> int:
    accum = max(1, round(wanted / per_round))
    if abs(accum * per_round - wanted) > 0.1 * wanted:
        logger.warning(
            f"An update holds up to {accum * per_round:g} s of audio, not the {wanted:g} s of "
            "--update-duration: it is a multiple of --world-size × --max-duration."
        )
    return accum


def _versions() -> dict[str, str]:
    versions = {"earful": __version__, "torch": str(torch.__version__)}
    checkout = Path(__file__).parents[2]
    if (checkout / ".git").exists():  # An installed package may lie within someone else's repository.
        command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
        with suppress(OSError, subprocess.CalledProcessError):
            described = subprocess.run(command, cwd=checkout, capture_output=True, text=True, check=True)
            versions["commit"] = described.stdout.strip()
    return versions
