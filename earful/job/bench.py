"""`earful bench`: what a pretraining configuration costs on this device."""

import logging
import math
import statistics
import time
from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np
import torch

from earful.batch import SAMPLE_RATE, Batch
from earful.build import build_objective, build_optimizer, build_schedule
from earful.config import Settings, Values, setting
from earful.data.plan import CropConfig
from earful.errors import UserError
from earful.job.preflight import wants_graphs
from earful.job.settings import resolve, sizes_itself, with_max_duration
from earful.job.sizing import fits, largest
from earful.progress import Progress
from earful.training.compiling import switch_to_graphs
from earful.training.device import deterministic_algorithms
from earful.training.length import Length
from earful.training.step import StepConfig, Stepper
from earful.training.trial import peak_memory, synthetic_batch, wait_for
from earful.training.world import Place, join

logger = logging.getLogger(__name__)

_WARM_UP = 2
_USUAL_CLASSES = 500


@dataclass(frozen=True)
class BenchConfig(Settings):
    """The trial"""

    rounds: int = setting(5, "micro-batches to time", at_least=1)
    clip_duration: float = setting(12.5, "seconds of a typical cut, before cropping", at_least=0.1)
    corpus_hours: float = setting(960.0, "size of the corpus, for the length of an epoch", above=0)


def bench(given: Values) -> None:
    config = BenchConfig.from_flags(given)
    given = {name: value for name, value in given.items() if name not in BenchConfig.rules()}
    with deterministic_algorithms() if given.get("deterministic") else nullcontext():
        _bench(config, given)


def _bench(config: BenchConfig, given: Values) -> None:
    values = resolve(given, resumes=False)
    classes = values.get("num_classes") or _USUAL_CLASSES
    objective, world = build_objective(values | {"num_classes": classes}), join(Place(), values["device"])
    stepper = Stepper(StepConfig.from_values(values), objective, build_optimizer(values), world)
    crop = CropConfig.from_values(values)
    samples = int(crop.batch_lengths(np.array([round(config.clip_duration * SAMPLE_RATE)]))[0])

    def noise(seconds: float, seed: int = 0) -> Batch:
        return synthetic_batch(
            objective, max(1, int(seconds * SAMPLE_RATE) // samples), samples, classes, seed
        )

    if sizes_itself(given, values, resumes=False):
        chosen = largest(
            values, samples / SAMPLE_RATE, math.inf, lambda s: fits(stepper, [noise(s)]), stepper
        )
        values = with_max_duration(chosen, values, given)
    full = noise(values["max_duration"])
    rows = len(full.waveforms)
    if wants_graphs(values, world):
        sample = noise(max(full.seconds / 3, min(2, rows) * full.seconds / rows))
        switch_to_graphs(stepper, sample, iter([full]), cache=None)
    if world.device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    name = (
        torch.cuda.get_device_name()
        if world.device.type == "cuda"
        else f"{torch.get_num_threads()} CPU threads"
    )
    precision = str(stepper.dtype).removeprefix("torch.")
    logger.info(
        f"Timing micro-batches of {rows} × {samples / SAMPLE_RATE:.1f} s of noise in {precision}, on {name}."
    )

    accum, devices = values["accum_grad"], values["world_size"]
    passes, steps = [], []
    for seed in range(_WARM_UP + config.rounds):
        batch = noise(values["max_duration"], seed)
        # With accumulation, memory peaks in the second micro-batch. One untimed round shows that.
        batches = [batch] * (min(2, accum) if seed == _WARM_UP - 1 else 1)
        began = time.perf_counter()
        stepper.accumulate(batches, batch.targets.count * stepper.scale)  # So that fp16 does not overflow.
        wait_for(world.device)
        passes.append(time.perf_counter() - began)
        if not (norm := stepper.gradient_norm()).isfinite():
            raise UserError("The gradient is not finite. Try another --precision.")
        stepper.apply(norm, rate_factor=1e-3)
        wait_for(world.device)
        steps.append(time.perf_counter() - began - passes[-1])

    seconds = accum * statistics.median(passes[_WARM_UP:]) + statistics.median(steps[_WARM_UP:])
    audio = accum * batch.seconds
    logger.info(f"Throughput: {audio / seconds:,.0f} audio s/s on this device.")
    logger.info(f"Peak memory: {peak_memory(world.device) / 2**30:.1f} GiB.")
    logger.info(f"An update: {seconds:.3g} s, with --accum-grad {accum} on each of {devices} devices.")
    # An epoch takes one crop of each cut.
    plan_length = math.ceil(config.corpus_hours * 3600 / config.clip_duration / rows)
    per_epoch = math.ceil(plan_length / (accum * devices))
    length = Length(values["max_updates"], values["num_epochs"], build_schedule(values))
    updates = length.last_update(Progress(), plan_length, accum * devices) or per_epoch
    logger.info(
        f"Projected run: {updates * seconds / 3600:,.1f} h for {updates:,.0f} updates, or "
        f"{updates / per_epoch:,.1f} epochs of {config.corpus_hours:,g} h. That leaves out communication, "
        "reading data, validation and saving."
    )
