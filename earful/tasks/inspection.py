"""--dry-run and --print-diagnostics. They run in one process, and write nothing."""

import logging
from itertools import islice

from earful.errors import UserError
from earful.experiment.folder import Experiment
from earful.runtime.world import Place, join
from earful.tasks.assembly import assemble, take_up
from earful.tasks.job import Job
from earful.tasks.preflight import try_largest_batches
from earful.tasks.probes import probe_sample
from earful.training.diagnostics import diagnostics_table

logger = logging.getLogger(__name__)

_INSPECTED_BATCHES = 5


def inspect(job: Job) -> None:
    task, state = assemble(job, Place(), join(Place(), job.run.hardware.device))
    run, train = task.run, task.train
    probe_sample(run)
    take_up(Experiment(run.loop.exp_dir, run.checkpoints).find_start(), task, state)
    if run.health.sanity_check:
        try_largest_batches(state, train)
    shares = list(
        islice(train.shares(train.plan(run.loop.seed, state.progress.epochs + 1)), _INSPECTED_BATCHES)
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
