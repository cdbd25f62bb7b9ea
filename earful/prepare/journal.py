"""Parallel work on files or shards. A journal keeps each result, so that the next run need not repeat it."""

import json
import logging
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from tqdm import tqdm

from earful.io import atomic
from earful.io.identity import digest_of, stamp
from earful.io.json_lines import read_lines
from earful.runtime.pool import WorkerPool

logger = logging.getLogger(__name__)

Job = TypeVar("Job")

_JOBS_PER_THREAD = {"files": 128, "shards": 2}  # In one round of the pool.
_SECONDS_BETWEEN_LINES = 60


class Done(NamedTuple):
    result: Any  # Plain values, which JSON can hold.
    written: str | None = None  # A file that the job wrote. The result is valid while that is unchanged.
    is_final: bool = True  # False after a failure that may pass, so that the next run tries again.


def do_once(
    verb: str,
    unit: str,
    work: Callable[[Job], Done],
    jobs: Mapping[str, Job],
    journal: Path,
    pool: WorkerPool,
) -> list[Any]:
    """The results, in the order of `jobs`. A job's key is a hash of all that its result depends on."""
    lines = {line[0]: line for line in _valid_lines(journal) if line[0] in jobs}
    atomic.write(journal, "".join(json.dumps(line) + "\n" for line in lines.values()))
    results = {key: line[1] for key, line in lines.items()}
    todo = [key for key in jobs if key not in results]
    if results:
        logger.info(f"{len(results):,} of {len(jobs):,} {unit} are unchanged since the last run.")
    if todo:
        logger.info(f"{verb} {len(todo):,} {unit}.")

    outcomes = pool.map(work, (jobs[key] for key in todo), _JOBS_PER_THREAD[unit])
    bar = tqdm(outcomes, verb, len(todo), disable=None, leave=False)
    last_logged = time.monotonic()
    with closing(outcomes), atomic.naming(journal), journal.open("a", buffering=1) as file:
        for key, done in zip(todo, bar, strict=True):
            results[key] = done.result
            if done.is_final:
                file.write(json.dumps([key, done.result, done.written, _state(done)]) + "\n")
            if not sys.stderr.isatty() and time.monotonic() - last_logged > _SECONDS_BETWEEN_LINES:
                logger.info(f"{len(results):,} of {len(jobs):,} {unit} are done.")
                last_logged = time.monotonic()
    return [results[key] for key in jobs]


def _valid_lines(journal: Path) -> Iterator[list[Any]]:
    folder = f"{journal.parent.resolve()}/"
    for line in read_lines(journal):
        with suppress(ValueError, TypeError):
            key, result, written, state = line
            is_here = written is None or str(written).startswith(folder)  # The folder may be a copy.
            if isinstance(key, str) and is_here and state == _state(Done(result, written)):
                yield line


def _state(done: Done) -> str:
    return digest_of([json.dumps(done.result), done.written and stamp(done.written)])
