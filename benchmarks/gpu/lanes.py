"""Jobs side by side, as compiling takes minutes. While one is being timed, all the others stand still."""

import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path

Alone = Callable[[], AbstractContextManager[None]]


@dataclass(frozen=True)
class Job:
    title: str
    work: Callable[[Alone], None]  # It prints its results, and times things within `alone()`.
    memory: float  # GiB of the GPU.


def run_jobs(jobs: list[Job], memory: float, lanes: int, seconds: float, folder: Path) -> dict[str, str]:
    """Start jobs in order, as memory and lanes allow. Return how each ended. Job N prints to `folder`/N."""
    context, began = multiprocessing.get_context("spawn"), time.monotonic()
    waiting = dict(enumerate(jobs))
    running: dict[Connection, tuple[Job, BaseProcess]] = {}
    endings = {job.title: "not begun in time" for job in jobs}

    def left() -> float:
        return max(0, began + seconds - time.monotonic())

    def signal_all(number: int, but: Connection | None = None) -> None:
        for pipe, (_, process) in running.items():
            if pipe is not but:
                _signal(process, number)

    try:
        while (waiting or running) and left():
            for number, job in list(waiting.items()):
                used = sum(other.memory for other, _ in running.values())
                if not running or (len(running) < lanes and used + job.memory <= memory):
                    ours, theirs = context.Pipe()
                    process = context.Process(target=_serve, args=(job, theirs, folder / str(number)))
                    process.start()
                    theirs.close()
                    running[ours], endings[job.title] = (waiting.pop(number), process), "cut short"
            for pipe in wait(list(running), left()):
                assert isinstance(pipe, Connection)
                try:
                    pipe.recv()
                    signal_all(signal.SIGSTOP, but=pipe)
                    pipe.send(None)
                    if pipe.poll(left()):
                        pipe.recv()
                except (EOFError, ConnectionError):
                    job, ended = running.pop(pipe)
                    ended.join(5)
                    _signal(ended, signal.SIGKILL)
                    verb = "FAILED" if ended.exitcode else "done"
                    endings[job.title] = f"{verb} after {time.monotonic() - began:.0f} s"
                    print(f"{job.title}: {endings[job.title]}", flush=True)
                finally:
                    signal_all(signal.SIGCONT)
    finally:
        signal_all(signal.SIGKILL)
    return endings


def _signal(process: BaseProcess, number: int) -> None:
    """With the compiler's workers, which are in its process group once it has started up."""
    assert process.pid
    try:
        os.killpg(process.pid, number)
    except ProcessLookupError:
        if process.is_alive():
            with suppress(ProcessLookupError):
                os.kill(process.pid, number)


def _serve(job: Job, pipe: Connection, output: Path) -> None:
    os.setpgid(0, 0)
    os.set_inheritable(pipe.fileno(), False)  # Its closing says that the job has ended.
    with output.open("w") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]

    @contextmanager
    def alone() -> Iterator[None]:
        pipe.send(None)
        pipe.recv()
        try:
            yield
        finally:
            pipe.send(None)

    job.work(alone)
