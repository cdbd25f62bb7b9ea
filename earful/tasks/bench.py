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
from earful.config.components import DISTILL
from earful.errors import UserError
from earful.progress import Progress
from earful.runtime.device import deterministic_algorithms
from earful.runtime.world import Place, join
from earful.settings import Settings, setting
from earful.tasks.distillation import build_student
from earful.tasks.job import Job
from earful.tasks.train import should_compile
from earful.training.compile import compile_model
from earful.training.sizing import fits, largest
from earful.training.step import Stepper
from earful.training.trainer import RunLength
from earful.training.trial import peak_memory, synthetic_batch, wait_for

logger = logging.getLogger(__name__)

_WARM_UP = 2
_USUAL_CLASSES = 500


@dataclass(frozen=True)
class BenchConfig(Settings):
    """The trial"""

    rounds: int = setting(5, "micro-batches to time", at_least=1)
    clip_duration: float = setting(12.5, "seconds of a typical cut, before cropping", at_least=0.1)
    corpus_hours: float = setting(960.0, "size of the corpus, for the length of an epoch", above=0)


def bench(job: Job, config: BenchConfig) -> None:
    with deterministic_algorithms() if job.run.step.deterministic else nullcontext():
        _bench(job, config)


def _bench(job: Job, config: BenchConfig) -> None:
    model = job.run.model.with_classes(_USUAL_CLASSES)
    crop = job.run.plan
    classes = model.num_classes or _USUAL_CLASSES
    start = Progress()
    objective = build_student(job.run)[0] if model.choices.objective == DISTILL else model.build()
    world = join(Place(), job.run.hardware.device)
    stepper = Stepper(job.run.step, objective, model.build_optimizer(), world)
    samples = int(crop.batch_lengths(np.array([round(config.clip_duration * SAMPLE_RATE)]))[0])

    def noise(seconds: float, seed: int = 0) -> Batch:
        return synthetic_batch(
            objective, max(1, int(seconds * SAMPLE_RATE) // samples), samples, classes, seed
        )

    if job.sizes_itself:
        chosen = largest(
            job.run.loop, samples / SAMPLE_RATE, math.inf, lambda s: fits(stepper, [noise(s)]), stepper
        )
        job = job.with_max_duration(chosen)
    loop = job.run.loop
    max_duration = job.run.plan.max_duration
    full = noise(max_duration)
    rows = len(full.waveforms)
    if should_compile(job.run, world):
        sample = noise(max(full.seconds / 3, min(2, rows) * full.seconds / rows))
        compile_model(stepper, sample, iter([full]), start, cache=None)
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

    accum, devices = loop.accum_grad, loop.world_size
    passes, steps = [], []
    for seed in range(_WARM_UP + config.rounds):
        batch = noise(max_duration, seed)
        # With accumulation, memory peaks in the second micro-batch. One untimed round shows that.
        batches = [batch] * (min(2, accum) if seed == _WARM_UP - 1 else 1)
        began = time.perf_counter()
        stepper.accumulate(batches, batch.targets.count * stepper.scale, start)  # So fp16 does not overflow.
        wait_for(world.device)
        passes.append(time.perf_counter() - began)
        norm = stepper.finish_gradients()
        if not norm.isfinite():
            raise UserError("The gradient is not finite. Try another --precision.")
        stepper.clip_and_step(norm, lr_factor=1e-3)
        stepper.after_update(Progress(seed + 1))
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
    length = RunLength(loop.max_updates, loop.num_epochs, model.build_schedule())
    updates = length.last_update(start, plan_length, accum * devices) or per_epoch
    logger.info(
        f"Projected run: {updates * seconds / 3600:,.1f} h for {updates:,.0f} updates, or "
        f"{updates / per_epoch:,.1f} epochs of {config.corpus_hours:,g} h. That leaves out communication, "
        "reading data, validation and saving."
    )
