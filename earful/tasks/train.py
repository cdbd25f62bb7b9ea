"""A training job from start to end: each rank builds the model, resumes, compiles and runs the trainer."""

import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path

import torch

from earful import __version__
from earful.config.components import FULL_SIZE
from earful.config.run import Run
from earful.data.loader import Loader
from earful.data.manifest import READERS_LOCK
from earful.data.plan import largest_batches, typical_batches
from earful.errors import UserError, explain
from earful.experiment.folder import BEST, BEST_PROBE, Experiment, Start
from earful.experiment.health import UNUSABLE, shortfalls
from earful.experiment.metrics import read_metrics
from earful.io import locks
from earful.runtime.console import log_to_file
from earful.runtime.device import deterministic_algorithms
from earful.runtime.launch import launch
from earful.runtime.signals import STOP_SIGNALS, StopRequest, handling
from earful.runtime.world import Place, World, join, leave
from earful.settings import flag, spell
from earful.tasks.assembly import assemble, take_up
from earful.tasks.job import Job
from earful.tasks.probes import probe_sample, probing
from earful.tasks.task import Task
from earful.training.checkpointing import RunState, Saver
from earful.training.compile import compile_model
from earful.training.diagnostics import diagnostics_table
from earful.training.monitor import HealthMonitor
from earful.training.trainer import Trainer
from earful.training.trial import release_memory, reserving_update_memory, trial_pass, unfrozen

logger = logging.getLogger(__name__)

_INSPECTED_BATCHES = 5
_SHAPES_ON_A_CPU = 4  # A pass takes long there, and no kernel is planned per shape.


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
        health = HealthMonitor(run.health, state, saver, train.cuts)
        probes = probing(run, sample, state, stop_request) if sample else None
        trainer = Trainer(run.loop, state, schedule, train, task.valid, saver, health, stop_request, probes)
        if world.is_main and not trainer.ending():
            experiment.check_space(state.checkpoint_bytes(), trainer.last_epoch())
        if should_compile(run, world) and not trainer.ending():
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


def inspect(job: Job) -> None:
    task, state = assemble(job, Place(), join(Place(), job.run.hardware.device))
    run, train = task.run, task.train
    probe_sample(run)
    take_up(Experiment(run.loop.exp_dir, run.checkpoints).find_start(), task, state)
    if run.health.sanity_check:
        try_largest_batches(state, train)
    shares = list(
        islice(train.updates(train.plan(run.loop.seed, state.progress.epochs + 1)), _INSPECTED_BATCHES)
    )
    unreadable = [problem for share in shares for problem in share.unreadable.values()]
    if not any(share.batches[0].targets.count for share in shares):
        raise UserError(
            f"{unreadable[0]}; nor can any other file tried. If the audio moved, run `earful prepare` again."
        )
    for problem in unreadable:
        logger.warning("%s.", problem)
    if run.health.print_diagnostics:
        batches = [share.batches[0] for share in shares]
        logger.info("%s", diagnostics_table(state.stepper, batches, state.progress))
    else:
        logger.info("The dry run is done: the run can start.")


def try_largest_batches(state: RunState, train: Loader) -> None:
    stepper = state.stepper
    with reserving_update_memory(stepper):
        for share in train.updates(largest_batches(train.plan(0, 0))):
            trial_pass(stepper, share.batches[0], unfrozen(stepper, state.progress))
    release_memory()
    logger.info("The largest micro-batches fit in memory.")


def should_compile(run: Run, world: World) -> bool:
    if run.step.compile != "auto":
        return bool(run.step.compile)
    return world.device.type == "cuda" and run.model.choices.preset in FULL_SIZE and not run.health.inf_check


def compile_for(state: RunState, train: Loader, cache: Path, stop_request: StopRequest) -> None:
    plan = typical_batches(train.plan(0, 0))
    if state.stepper.world.device.type == "cpu":
        plan = [*plan[: -1 : max(1, len(plan) // (_SHAPES_ON_A_CPU - 1))], plan[-1]]
    sample = replace(plan[0], rows=plan[0].rows[: max(2, len(plan[0].rows) // 3)])
    batches = (share.batches[0] for share in train.updates([sample, *plan]))
    compile_model(state.stepper, next(batches), batches, state.progress, cache, stop_request)
