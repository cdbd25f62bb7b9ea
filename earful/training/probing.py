"""Probing the encoder while it trains. The main rank measures, and no rank's state changes by it."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from earful.errors import explain
from earful.experiment.folder import BEST_PROBE
from earful.experiment.quality import MEASURES, Metrics, choose_layer, merit
from earful.settings import Settings, setting
from earful.training.checkpointing import RunState
from earful.training.metrics import MetricsLogger

logger = logging.getLogger(__name__)

SAMPLE_SECONDS = 1200.0
_WITH_CUTS = ("--probe-cuts", lambda settings: settings.probe_cuts)


@dataclass(frozen=True)
class ProbingConfig(Settings):
    """Probing while pretraining"""

    probe_cuts: tuple[Path, ...] = setting(
        (), f"manifests on which to measure the layers, and choose {BEST_PROBE}", repeatable=True
    )
    probe_phones: Path | None = setting(
        None, "phone alignments (CTM) of some of those cuts", needs=_WITH_CUTS
    )
    probe_interval: int = setting(
        10_000, "updates between probes; the last is at the end", at_least=1, needs=_WITH_CUTS
    )
    probe_duration: float = setting(
        SAMPLE_SECONDS, "seconds of audio in their sample", above=0, needs=_WITH_CUTS
    )


@dataclass
class Probing:
    config: ProbingConfig
    state: RunState
    sample: str  # Its identity.
    measure: Callable[[], list[Metrics] | None]  # Each layer's; `None` if the run is asked to stop meanwhile.

    def __post_init__(self) -> None:
        self._world = self.state.stepper.world.with_long_timeout()
        if self.state.probed.get("sample") != self.sample:  # Figures of other cuts do not compare.
            self.state.probed = {"sample": self.sample}

    def run_if_due(self, ended: bool, reporter: MetricsLogger) -> list[str]:
        """Returns the names that the state has earned. Every rank must call it."""
        progress, memory = self.state.progress, self.state.probed
        due = ended or progress.updates % self.config.probe_interval == 0
        if not due or memory.get("update", 0) == progress.updates:
            return []
        if (layers := self._world.gather(self._try() if self._world.is_main else None)[0]) is None:
            return []
        memory["update"] = progress.updates
        if not layers:
            return []
        choice = choose_layer(layers)
        # Rank cannot compare layers, but within one it follows quality.
        measure, judged = choice["chosen_by"] or "effective_rank", layers[(choice["best_layer"] or 0) - 1]
        metrics = {name: judged[name] for name in MEASURES if name in judged}
        metrics |= {"best_layer": choice["best_layer"]} if choice["best_layer"] else {}
        metrics |= {
            f"layer_{each['layer']}/{name}": each[name]
            for each in layers
            for name in MEASURES
            if name in each
        }
        reporter.report("probe", progress, metrics)
        if measure not in judged or (earned := merit(judged, measure)) <= memory.get("best", -math.inf):
            return []
        memory["best"] = earned
        return [BEST_PROBE]

    def _try(self) -> list[Metrics] | None:
        self.state.stepper.objective.eval()
        try:
            return self.measure()
        except Exception as error:  # A measurement must not cost the run.
            logger.debug("The probe failed.", exc_info=True)
            logger.warning("This probe is skipped, and the run goes on. %s", explain(error) or repr(error))
            return []
