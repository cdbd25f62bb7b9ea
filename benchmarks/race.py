"""Timing contenders in turns, so that a change in the machine's load hits all alike.

Each lives in a process of its own, so that Earful's allocator setting reaches no other.
"""

import multiprocessing
import time
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection

import torch

from earful.training.trial import wait_for

Contender = Callable[[], Callable[[], object]]  # Sets up, and returns the work to be timed.
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def describe_hardware() -> str:
    name = torch.cuda.get_device_name() if DEVICE.type == "cuda" else f"{torch.get_num_threads()} CPU threads"
    return f"{name}, torch {torch.__version__}"


def race(field: Mapping[str, Contender], rounds: int, warm_up: int = 2) -> dict[str, list[float]]:
    context = multiprocessing.get_context("spawn")
    pipes, processes = {}, []
    for name, contender in field.items():
        pipes[name], theirs = context.Pipe()
        processes.append(context.Process(target=_serve, args=(contender, theirs), daemon=True))
        processes[-1].start()
        theirs.close()
    for pipe in pipes.values():
        pipe.recv()
    times: dict[str, list[float]] = {name: [] for name in field}
    for _ in range(warm_up + rounds):
        for name, pipe in pipes.items():
            try:
                pipe.send(True)
                times[name].append(pipe.recv())
            except (EOFError, ConnectionError):
                raise SystemExit(f"{name} has died. All contenders must fit in memory together.") from None
    for pipe, process in zip(pipes.values(), processes, strict=True):
        pipe.send(False)
        process.join()
    return {name: seconds[warm_up:] for name, seconds in times.items()}


def _serve(contender: Contender, pipe: Connection) -> None:
    work = contender()
    pipe.send("ready")
    while pipe.recv():
        began = time.perf_counter()
        work()
        wait_for(DEVICE)
        pipe.send(time.perf_counter() - began)
