"""What each process of a training job does."""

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
from earful.build import RECOGNITION, build_optimizer, build_schedule
from earful.config import Values, flag, spell
from earful.console import log_to_console, log_to_file
from earful.data.loader import Loader
from earful.errors import UserError, explain
from earful.job.finetuning import finetuning_task
from earful.job.inheritance import check_resumable, initialise_from
from earful.job.preflight import compile_for, try_largest_batches, wants_graphs
from earful.job.pretraining import pretraining_task
from earful.job.settings import audio_per_update, resolve, sizes_itself, starting_weights, with_max_duration
from earful.job.sizing import size_for
from earful.training.average import ModelAverage
from earful.training.checkpoint import Checkpoint, read_checkpoint
from earful.training.device import deterministic_algorithms
from earful.training.diagnostics import diagnostics_table
from earful.training.experiment import BEST, CheckpointConfig, Experiment, Start
from earful.training.health import Health, HealthConfig
from earful.training.launch import launch, outer_place
from earful.training.saver import Saver
from earful.training.signals import STOP_SIGNALS, StopRequest, handling
from earful.training.state import RunState
from earful.training.step import StepConfig, Stepper
from earful.training.trainer import RunConfig, Trainer
from earful.training.world import Place, World, join, leave

logger = logging.getLogger(__name__)

_INSPECTED_BATCHES = 5


def train(given: Values) -> None:
    """`given` holds the flags that were typed, by setting name."""
    if (place := outer_place()) and place.rank:
        log_to_console(silent=True)
    values = resolve(given)
    sizing = given if sizes_itself(given, values) else None
    if values["dry_run"] or values["print_diagnostics"]:
        _inspect(values, sizing)
    else:
        launch(partial(_run_rank, values, sizing), values["world_size"], values["master_port"])


def _inspect(values: Values, sizing: Values | None) -> None:
    """Runs in one process, and writes nothing."""
    state, train, _ = _assemble(values, sizing, Place(), join(Place(), values["device"]))
    experiment = Experiment(Path(values["exp_dir"]), CheckpointConfig.from_values(values))
    _take_up(experiment.find_start(), state)
    if values["sanity_check"]:
        try_largest_batches(state.stepper, train)
    shares = list(
        islice(train.shares(train.plan(values["seed"], state.progress.epochs + 1)), _INSPECTED_BATCHES)
    )
    unreadable = [problem for share in shares for problem in share.unreadable.values()]
    if not any(share.batches[0].targets.count for share in shares):
        raise UserError(
            f"{unreadable[0]}; nor can any other file tried. If the audio moved, run `earful prepare` again."
        )
    for problem in unreadable:
        logger.warning("%s.", problem)
    if values["print_diagnostics"]:
        logger.info("%s", diagnostics_table(state.stepper, [share.batches[0] for share in shares]))
    else:
        logger.info("The dry run is done: the run can start.")


def _run_rank(values: Values, sizing: Values | None, place: Place) -> None:
    stop_request = StopRequest()
    experiment = Experiment(Path(values["exp_dir"]), CheckpointConfig.from_values(values))
    with ExitStack() as stack:
        if values["deterministic"]:
            stack.enter_context(deterministic_algorithms())
        world = join(place, values["device"])  # It may wait long, and a signal must still end that.
        stack.enter_context(handling(STOP_SIGNALS, stop_request.receive))
        state, train, valid = _assemble(values, sizing, place, world)
        if world.is_main:
            stack.enter_context(experiment.locked())
        start = world.gather(experiment.find_start() if world.is_main else Start(None))[0]
        _begin(experiment, start, state)
        if world.is_main:
            stack.enter_context(_recording_failure(experiment))
        if values["sanity_check"]:
            try_largest_batches(state.stepper, train)
        saver, config = Saver(experiment, state), RunConfig.from_values(state.settings)
        health = Health(HealthConfig.from_values(values), state, saver, len(train.cuts))
        trainer = Trainer(config, state, build_schedule(values), train, valid, saver, health, stop_request)
        if wants_graphs(values, world) and not trainer.ending():
            compile_for(state.stepper, train, experiment.folder / "compile-cache", stop_request)
        finished = trainer.run()
        if world.is_main:
            experiment.set_status("finished" if finished else "stopped")
        if finished:
            logger.info("Finished at update %d, as %s is reached.", state.progress.updates, trainer.ending())
        else:
            logger.info("Stopped on request at update %d. The same command resumes.", state.progress.updates)
        leave(world)


@contextmanager
def _recording_failure(experiment: Experiment) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        logger.error("%s", explain(error) or "The run failed.", exc_info=not explain(error))
        with suppress(OSError):
            experiment.set_status("failed")
        raise


def _assemble(
    values: Values, sizing: Values | None, place: Place, world: World
) -> tuple[RunState, Loader, Loader]:
    """`sizing` holds the typed flags, if --max-duration is to be chosen."""
    torch.manual_seed(values["seed"])
    task = (finetuning_task if values["objective"] == RECOGNITION else pretraining_task)(values)
    values, train, valid, data = task.values, task.train, task.valid, {}
    stepper = Stepper(StepConfig.from_values(values), task.objective, build_optimizer(values), world)
    if sizing is not None:
        values = with_max_duration(size_for(task, stepper), values, sizing)
    for name, loader in (("train", train), ("valid", valid)):
        loader.config = replace(loader.config, max_duration=values["max_duration"])
        loader.workers = place.readers() if values["num_workers"] is None else values["num_workers"]
        loader.pin_memory = world.device.type == "cuda"
        data[name] = {"identity": loader.cuts.identity(), "description": loader.cuts.describe()}
    data |= task.data
    state = RunState(stepper, ModelAverage(values["average_period"]), values, data, len(train.plan(0, 0)))
    _describe(state)
    if train.cuts.seconds < audio_per_update(values):
        logger.warning(
            "The training data is less than that, so every update is a whole epoch. Try a smaller --preset."
        )
    return state, train, valid


def _describe(state: RunState) -> None:
    values, stepper = state.settings, state.stepper
    parameters = sum(parameter.numel() for parameter in stepper.objective.parameters())
    logger.info(
        f"Model: {values['objective']} with {values['frontend']} and {values['encoder']}, preset "
        f"{values['preset']}; {parameters / 1e6:.{1 if parameters > 1e7 else 2}f} M parameters "
        f"({parameters:,}); {str(stepper.dtype).removeprefix('torch.')} on {stepper.world.device.type}."
    )
    logger.info(f"Optimiser: {values['optimizer']} at {stepper.base_rate:g}, {values['scheduler']} schedule.")
    if values["deterministic"] and stepper.world.device.type == "cpu" and values["compile"] is not True:
        logger.info("--deterministic 1 changes nothing here: eager runs on a CPU are exact anyway.")
    if values["feature_grad_mult"] == 0:
        logger.info("The front end is frozen, as --feature-grad-mult is 0.")
    logger.info("Data: %s.", "; ".join(f"{name}: {part['description']}" for name, part in state.data.items()))
    logger.info(
        f"Audio per update: up to {audio_per_update(values):,g} s (--world-size {values['world_size']} × "
        f"--accum-grad {values['accum_grad']} × --max-duration {values['max_duration']:g}). "
        f"An epoch has {state.plan_length:,} micro-batches."
    )


def _take_up(start: Start, state: RunState) -> Checkpoint | None:
    values = state.settings
    if start.path is None:
        if source := starting_weights(values):
            initialise_from(source, state.stepper.objective, values, state.data)
        return None
    checkpoint = read_checkpoint(start.path)
    check_resumable(start.path, checkpoint, values, state.data)
    state.restore(checkpoint)
    logger.info("Resuming from %s, at update %d.", start.path, state.progress.updates)
    return checkpoint


def _begin(experiment: Experiment, start: Start, state: RunState) -> None:
    """Nothing in the folder changes until every rank has read the checkpoint and accepted it."""
    world = state.stepper.world
    checkpoint = _take_up(start, state)
    world.sum(0)
    if world.is_main:
        log_to_file(experiment.folder / "log" / time.strftime("log-train-%Y-%m-%d-%H-%M-%S"))
        flags = " ".join(f"{flag(name)} {spell(value)}" for name, value in state.settings.items())
        logger.debug("Earful %s, torch %s. Settings: %s", __version__, torch.__version__, flags)
        experiment.commit(start, checkpoint)
        experiment.set_status("running")
    if not world.gather((experiment.folder / BEST).exists())[0]:
        state.best_valid_loss = None
