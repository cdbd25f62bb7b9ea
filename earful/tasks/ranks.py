"""What each process of a training job does."""

import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

import torch

from earful import __version__
from earful.data.manifest import READERS_LOCK
from earful.errors import explain
from earful.experiment.folder import BEST, BEST_PROBE, Experiment, Start
from earful.experiment.metrics import read_metrics
from earful.experiment.shortfalls import UNUSABLE, shortfalls
from earful.io import locks
from earful.runtime.console import log_to_file
from earful.runtime.device import deterministic_algorithms
from earful.runtime.launch import launch
from earful.runtime.signals import STOP_SIGNALS, StopRequest, handling
from earful.runtime.world import Place, join, leave
from earful.settings import flag, spell
from earful.tasks.assembly import assemble, take_up
from earful.tasks.inspection import inspect
from earful.tasks.job import Job
from earful.tasks.preflight import compile_for, try_largest_batches, wants_graphs
from earful.tasks.probes import probe_sample, probing
from earful.tasks.task import Task
from earful.training.health import Health
from earful.training.saver import Saver
from earful.training.state import RunState
from earful.training.trainer import Trainer

logger = logging.getLogger(__name__)


def train(job: Job) -> None:
    run = job.run
    if run.loop.dry_run or run.health.print_diagnostics:
        inspect(job)
    else:
        launch(partial(_run_rank, job), run.loop.world_size, run.loop.master_port)


def _run_rank(job: Job, place: Place) -> None:
    stop_request, experiment = StopRequest(), Experiment(job.run.loop.exp_dir, job.run.checkpoints)
    with ExitStack() as stack:
        if job.run.step.deterministic:
            stack.enter_context(deterministic_algorithms())
        world = join(place, job.run.hardware.device)  # It may wait long, and a signal must still end that.
        stack.enter_context(handling(STOP_SIGNALS, stop_request.receive))
        task, state = assemble(job, place, world)
        sample = probe_sample(task.run)
        for folder in {manifest.parent for manifest in task.manifests}:
            stack.enter_context(locks.shared(folder / READERS_LOCK))
        if world.is_main:
            stack.enter_context(experiment.locked())
        start = world.gather(experiment.find_start() if world.is_main else Start(None))[0]
        _begin(experiment, start, job, task, state)
        if world.is_main:
            stack.enter_context(_recording_failure(experiment, state))
        run, train = task.run, task.train
        if run.health.sanity_check:
            try_largest_batches(state, train)
        saver, schedule = Saver(experiment, state), run.model.build_schedule()
        health = Health(run.health, state, saver, train.cuts)
        probes = probing(run, sample, state, stop_request) if sample else None
        trainer = Trainer(run.loop, state, schedule, train, task.valid, saver, health, stop_request, probes)
        if world.is_main and not trainer.ending():
            experiment.check_space(state.checkpoint_bytes(), trainer.last_epoch())
        if wants_graphs(run, world) and not trainer.ending():
            compile_for(state, train, experiment.folder / "compile-cache", stop_request)
        began_at = state.progress
        finished = trainer.run()
        if not finished:
            logger.info("Stopped on request at update %d. The same command resumes.", state.progress.updates)
        elif state.progress == began_at:
            logger.info("Finished at update %d before this start, so nothing is trained.", began_at.updates)
        else:
            logger.info("Finished at update %d, as %s is reached.", state.progress.updates, trainer.ending())
        if world.is_main:
            _record_end(experiment, state, finished)
        leave(world)


def _begin(experiment: Experiment, start: Start, job: Job, task: Task, state: RunState) -> None:
    """Nothing in the folder changes until every rank has read the checkpoint and accepted it."""
    world = state.stepper.world
    checkpoint = take_up(start, task, state)
    world.sum(0)
    if world.is_main:
        log_to_file(log := experiment.folder / "log" / time.strftime("log-train-%Y-%m-%d-%H-%M-%S"))
        flags = " ".join(f"{flag(name)} {spell(value)}" for name, value in task.run.to_values().items())
        logger.debug("Earful %s, torch %s. Settings: %s", __version__, torch.__version__, flags)
        experiment.commit(start, checkpoint)
        experiment.write_config(job.to_config(task.run))
        experiment.begin(state.progress, log=log.name, manifests=[path.name for path in task.manifests])
    if not world.gather((experiment.folder / BEST).exists())[0]:
        state.best_valid_loss = None
    if not world.gather((experiment.folder / BEST_PROBE).exists())[0]:
        state.probed.pop("best", None)


def _record_end(experiment: Experiment, state: RunState, finished: bool) -> None:
    found = shortfalls(read_metrics(experiment.metrics)) if finished else {}
    status = "stopped" if not finished else "unusable" if found.keys() & UNUSABLE else "finished"
    experiment.end(status, state.progress, **({"warnings": list(found.values())} if found else {}))
    for warning in found.values():
        logger.warning("%s", warning)


@contextmanager
def _recording_failure(experiment: Experiment, state: RunState) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        logger.error("%s", explain(error) or "The run failed.", exc_info=not explain(error))
        with suppress(OSError):
            experiment.end("failed", state.progress, message=explain(error) or f"{error!r}. See its log.")
        raise
