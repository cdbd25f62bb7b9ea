"""Turning the plan into micro-batches, and dealing those out to the ranks."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import KW_ONLY, dataclass, replace
from itertools import islice, tee
from typing import Any

import numpy as np
import soxr
import torch

from earful.audio.reading import UnreadableAudio
from earful.batch import FRAME_HOP, FRAME_RATE, SAMPLE_RATE, Batch, TargetDrawer, Transcript
from earful.data.augmentation import Augmenter
from earful.data.balance import Groups
from earful.data.cuts import CutTable
from earful.data.labels import LabelStore
from earful.data.plan import Balance, CropConfig, Plan, PlanConfig, PlannedBatch, plan_epoch
from earful.runtime.prefetch import prefetch


@dataclass(frozen=True)
class RankBatches:
    """One rank's part of one update."""

    batches: list[Batch]  # Never empty: an idle rank gets one batch with a target count of 0.
    unreadable: dict[str, str]  # cut id -> what is wrong
    taken: int  # Micro-batches that the update takes from the plan, on all ranks together.


@dataclass
class Loader(ABC):
    cuts: CutTable
    draw_targets: TargetDrawer
    config: PlanConfig
    _: KW_ONLY
    augmenter: Augmenter | None = None
    groups: Groups | None = None  # Only if there are several.
    balance: Balance | None = None  # Validation takes every cut once, and weighs the groups' metrics by it.
    # Further tensors for a batch's targets, from its unpadded waveforms.
    stored_targets: Callable[[Sequence[np.ndarray]], dict[str, torch.Tensor]] | None = None
    workers = 0
    pin_memory = False

    @property
    def lengths(self) -> np.ndarray:
        """The most samples that each cut can have."""
        return self.cuts.samples

    def plan(self, seed: int, epoch: int) -> Plan:
        return plan_epoch(self.lengths, self.config, seed, epoch, self.balance)

    def plans_by_group(self) -> dict[str, Plan]:
        """For validation: always the same crops and masks. A single group has no name."""
        if self.groups is None:
            return {"": self.plan(0, 0)}
        plans = {}
        for name, rows in zip(self.groups.names, self.groups.rows(), strict=True):
            plan = plan_epoch(self.lengths[rows], self.config, 0, 0)
            plans[name] = replace(plan, rows=rows[plan.rows])
        return plans

    def batches(self, plan: Sequence[PlannedBatch]) -> Iterator[Batch]:
        """All micro-batches of the plan, on this rank alone."""
        return (update.batches[0] for update in self.updates(plan))

    def updates(
        self, plan: Sequence[PlannedBatch], rank: int = 0, ranks: int = 1, accum: int = 1
    ) -> Generator[RankBatches, None, None]:
        """Yield this rank's part of each update. An update takes the next `ranks * accum` micro-batches."""
        return self.updates_of_epochs([plan], rank, ranks, accum)

    def updates_of_epochs(
        self, plans: Iterable[Sequence[PlannedBatch]], rank: int, ranks: int, accum: int
    ) -> Generator[RankBatches, None, None]:
        """No update spans two plans, but the reading runs ahead into the next."""
        to_read, to_deal = tee(plans)
        wanted = (planned for plan in to_read for planned in plan[rank::ranks])
        with closing(prefetch(self._load, wanted, self.workers, ahead=accum)) as loaded:
            for plan in to_deal:
                for first in range(0, len(plan), ranks * accum):
                    taken = min(ranks * accum, len(plan) - first)
                    mine = list(islice(loaded, len(range(rank, taken, ranks))))
                    batches = [batch for batch, _ in mine if batch is not None]
                    unreadable = {id: reason for _, failures in mine for id, reason in failures.items()}
                    yield RankBatches(batches or [self._filler()], unreadable, taken)

    @abstractmethod
    def _example(self, cut_index: int, samples: int, rng: np.random.Generator) -> tuple[np.ndarray, Any]:
        """At most `samples` of a cut's audio, and its labels."""

    @abstractmethod
    def _filler_labels(self) -> Any:
        """Any labels that suit one second of audio."""

    def _load(self, planned: PlannedBatch) -> tuple[Batch | None, dict[str, str]]:
        rng = np.random.default_rng(planned.seed)
        examples = []
        unreadable = {}
        for cut_index in planned.rows.tolist():
            try:
                examples.append((self.cuts.ids[cut_index], *self._example(cut_index, planned.samples, rng)))
            except UnreadableAudio as error:
                unreadable[self.cuts.ids[cut_index]] = f"{self.cuts.paths[cut_index]} cannot be read: {error}"
        if not examples:
            return None, unreadable
        ids, waveforms, labels = zip(*examples, strict=True)
        audio = np.zeros((len(ids), planned.samples), np.float32)
        unpadded = [padded[: len(waveform)] for padded, waveform in zip(audio, waveforms, strict=True)]
        for place, waveform in zip(unpadded, waveforms, strict=True):
            place[:] = waveform
        targets = self.draw_targets(audio, labels, rng)
        if self.augmenter:
            unreadable |= self.augmenter(unpadded, rng)
        if self.stored_targets:
            targets.tensors.update(self.stored_targets(unpadded))
        batch = Batch(torch.from_numpy(audio), targets, planned.seed, ids)
        return batch.map(torch.Tensor.pin_memory) if self.pin_memory else batch, unreadable

    def _filler(self) -> Batch:
        """DDP needs a backward pass from every rank, also from one that the update has no audio for."""
        rng = np.random.default_rng(0)
        noise = 0.1 * rng.standard_normal((1, SAMPLE_RATE), dtype=np.float32)
        targets = self.draw_targets(noise, [self._filler_labels()], rng)
        return Batch(torch.from_numpy(noise), replace(targets, count=0))


@dataclass
class CroppingLoader(Loader):
    """For pretraining: a batch's rows are cropped to one length, so there is no padding."""

    config: CropConfig
    labels: LabelStore | None = None

    def _example(self, cut_index: int, samples: int, rng: np.random.Generator) -> tuple[np.ndarray, Any]:
        # Crops begin on a frame, so that audio and labels stay aligned.
        spare_frames = (self.cuts.samples[cut_index] - samples) // FRAME_HOP
        first = int(rng.integers(spare_frames + 1)) if self.config.random_crop else 0
        if self.labels and self.labels.rate == FRAME_RATE // 2:
            first -= first % 2
        labels = self.labels and self.labels.at_frames(self.cuts.ids[cut_index], first, samples // FRAME_HOP)
        return self.cuts.audio(cut_index, first * FRAME_HOP, samples), labels

    def _filler_labels(self) -> np.ndarray:
        return np.zeros(FRAME_RATE, dtype=np.int64)


@dataclass
class PaddingLoader(Loader):
    """For fine-tuning: whole cuts, with their transcripts."""

    transcribe: Callable[[str, int], Transcript]  # From the text as written, and the samples.
    fits: Callable[[Transcript], bool]  # Whether its audio has enough frames for it.
    speeds: Sequence[float] = ()

    @property
    def lengths(self) -> np.ndarray:
        slowest = min([1, *self.speeds])
        return self.cuts.samples if slowest == 1 else np.ceil(self.cuts.samples / slowest).astype(np.int64)

    def _example(
        self, cut_index: int, samples: int, rng: np.random.Generator
    ) -> tuple[np.ndarray, Transcript]:
        audio = self.cuts.audio(cut_index)
        transcript = self.transcribe(self.cuts.texts[cut_index], len(audio))
        speed = rng.choice(self.speeds) if self.speeds else 1
        if speed != 1:
            perturbed = soxr.resample(audio, SAMPLE_RATE * speed, SAMPLE_RATE)
            changed = replace(transcript, samples=len(perturbed))
            if len(perturbed) <= samples and self.fits(changed):
                return perturbed, changed
        return audio, transcript

    def _filler_labels(self) -> Transcript:
        return Transcript(SAMPLE_RATE, [1], "")
