"""Turning the plan into micro-batches, and dealing those out to the ranks."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch

from earful.batch import FRAME_HOP, FRAME_RATE, SAMPLE_RATE, Batch, TargetDrawer, Targets
from earful.data.audio import UnreadableAudio
from earful.data.cuts import CutTable
from earful.data.labels import LabelStore
from earful.data.plan import PlanConfig, Planned, plan_epoch
from earful.prefetch import prefetch


@dataclass(frozen=True)
class Share:
    """One rank's part of one update."""

    batches: list[Batch]  # Never empty: an idle rank gets one batch with a target count of 0.
    unreadable: dict[str, str]  # cut id -> what is wrong
    taken: int  # Micro-batches that the update takes from the plan, on all ranks together.


@dataclass(frozen=True)
class Loader:
    cuts: CutTable
    labels: LabelStore | None
    draw_targets: TargetDrawer
    config: PlanConfig
    workers: int = 0
    pin_memory: bool = False

    def plan(self, seed: int, epoch: int) -> list[Planned]:
        return plan_epoch(self.cuts.samples, self.config, seed, epoch)

    def shares(
        self, plan: Sequence[Planned], rank: int = 0, ranks: int = 1, accum: int = 1
    ) -> Iterator[Share]:
        """Yield this rank's share of each update. An update takes the next `ranks * accum` micro-batches."""
        with closing(prefetch(self._load, plan[rank::ranks], self.workers, ahead=accum)) as loaded:
            for first in range(0, len(plan), ranks * accum):
                taken = min(ranks * accum, len(plan) - first)
                mine = list(islice(loaded, len(range(rank, taken, ranks))))
                batches = [batch for batch, _ in mine if batch is not None]
                unreadable = {id: reason for _, failures in mine for id, reason in failures.items()}
                yield Share(batches or [self._filler()], unreadable, taken)

    def _load(self, planned: Planned) -> tuple[Batch | None, dict[str, str]]:
        rng = np.random.default_rng(planned.seed)
        waveforms, labels, ids, unreadable = [], [], [], {}
        for row in planned.rows.tolist():
            # Crops begin on a frame, so that audio and labels stay aligned.
            spare_frames = (self.cuts.samples[row] - planned.samples) // FRAME_HOP
            first = int(rng.integers(spare_frames + 1)) if self.config.random_crop else 0
            try:
                waveforms.append(self.cuts.audio(row, first * FRAME_HOP, planned.samples))
            except UnreadableAudio as error:
                unreadable[self.cuts.ids[row]] = f"{self.cuts.paths[row]} cannot be read: {error}"
                continue
            ids.append(self.cuts.ids[row])
            if self.labels is not None:
                labels.append(self.labels.at_frames(ids[-1], first, planned.samples // FRAME_HOP))
        if not waveforms:
            return None, unreadable
        targets = self.draw_targets(len(ids), planned.samples, np.stack(labels) if labels else None, rng)
        batch = Batch(torch.from_numpy(np.stack(waveforms)), targets, planned.seed, tuple(ids))
        return batch.map(torch.Tensor.pin_memory) if self.pin_memory else batch, unreadable

    def _filler(self) -> Batch:
        """DDP needs a backward pass from every rank, also from one that the update has no audio for."""
        rng = np.random.default_rng(0)
        noise = 0.1 * rng.standard_normal((1, SAMPLE_RATE), dtype=np.float32)
        targets = self.draw_targets(1, SAMPLE_RATE, np.zeros((1, FRAME_RATE), dtype=np.int64), rng)
        return Batch(torch.from_numpy(noise), Targets(targets.tensors, count=0))
