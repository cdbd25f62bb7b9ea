"""Work on whole shards, which is shared out and need not be done twice."""

import json
import logging
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from tqdm import tqdm

from earful.io import atomic
from earful.io.identity import digest_of, stamp
from earful.io.json_lines import append_line, read_lines
from earful.runtime.pool import WorkerPool

logger = logging.getLogger(__name__)

Job = TypeVar("Job")


class Done(NamedTuple):
    result: Any  # As JSON holds it.
    written: str | None = None  # The result stands for as long as this file does.
    lasting: bool = True  # Otherwise it is tried again.


def do_once(
    title: str, work: Callable[[Job], Done], jobs: Mapping[str, Job], journal: Path, pool: WorkerPool
) -> list[Any]:
    """The results, in the order of `jobs`. A job's key stands for all that its result depends on."""
    lines = {}
    for line in read_lines(journal):
        with suppress(ValueError, TypeError):
            key, result, written, state = line
            if key in jobs and state == _state(result, written):
                lines[key] = line
    atomic.write(journal, "".join(json.dumps(line) + "\n" for line in lines.values()))
    results, todo = {key: line[1] for key, line in lines.items()}, [key for key in jobs if key not in lines]
    if todo:
        logger.info(f"{title} {len(todo):,} shards{f', after {len(lines):,} before' * bool(lines)}.")
    with closing(pool.map(work, (jobs[key] for key in todo), per_thread=2)) as fresh:
        for key, done in zip(todo, tqdm(fresh, title, len(todo), disable=None, leave=False), strict=True):
            results[key] = done.result
            if done.lasting:
                append_line(journal, [key, done.result, done.written, _state(done.result, done.written)])
    return [results[key] for key in jobs]


def _state(result: Any, written: str | None) -> str:
    return digest_of([json.dumps(result), written and stamp(written)])
