"""Seconds per training update, beside transformers and torchaudio: `python -m benchmarks.step`.

Each contender lives in a process of its own, so that Earful's allocator setting reaches no other.
They take turns, so that a change in the machine's load hits all alike.
"""

import argparse
import importlib.util
import multiprocessing
import statistics
import time
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection

import torch

from benchmarks import contenders
from benchmarks.contenders import Update, Workload
from earful.training.device import keep_heap

Builder = Callable[[Workload], Update]
_WARM_UP = 2


def _with_kept_heap(build: Builder, load: Workload) -> Update:
    keep_heap()
    return build(load)


def _field(load: Workload, objective: str) -> dict[str, Builder]:
    """Earful first, then its peers."""
    field: dict[str, Builder] = {"Earful": partial(contenders.earful, objective=objective)}
    name, peer = {
        "wav2vec2": ("transformers", contenders.transformers_wav2vec2),
        "hubert": ("torchaudio", contenders.torchaudio_hubert),
    }[objective]
    if importlib.util.find_spec(name) is None:
        print(f"{name} is not installed, so it is left out.")
        return field
    field[name] = peer
    if load.device.type == "cpu":
        field[f"{name}, with Earful's malloc setting"] = partial(_with_kept_heap, peer)
    return field


def _serve(build: Builder, load: Workload, pipe: Connection) -> None:
    update = build(load)
    while pipe.recv():
        began = time.perf_counter()
        update()
        if load.device.type == "cuda":
            torch.cuda.synchronize()
        pipe.send(time.perf_counter() - began)


def race(field: dict[str, Builder], load: Workload, rounds: int) -> dict[str, list[float]]:
    context = multiprocessing.get_context("spawn")
    pipes, processes = {}, []
    for name, build in field.items():
        pipes[name], theirs = context.Pipe()
        processes.append(context.Process(target=_serve, args=(build, load, theirs), daemon=True))
        processes[-1].start()
        theirs.close()
    times: dict[str, list[float]] = {name: [] for name in field}
    for _ in range(_WARM_UP + rounds):
        for name, pipe in pipes.items():
            pipe.send(True)
            times[name].append(pipe.recv())
    for pipe, process in zip(pipes.values(), processes, strict=True):
        pipe.send(False)
        process.join()
    return {name: seconds[_WARM_UP:] for name, seconds in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=8)
    parser.add_argument("--precision", choices=("bf16", "fp32"), default="bf16")
    parser.add_argument("--rounds", type=int, default=5)
    flags = parser.parse_args()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    load = Workload(flags.rows, flags.seconds, device, flags.precision)
    hardware = (
        torch.cuda.get_device_name() if device.type == "cuda" else f"{torch.get_num_threads()} CPU threads"
    )
    print(f"{load.rows} × {load.seconds:g} s, {load.precision}, {hardware}, torch {torch.__version__}")
    for objective in ("wav2vec2", "hubert"):
        times = race(_field(load, objective), load, flags.rounds)
        print(f"\n{objective + ' Base':<46}median s   range        time / Earful's")
        for name, seconds in times.items():
            median = statistics.median(seconds)
            ratio = median / statistics.median(times["Earful"])
            print(f"{name:<46}{median:8.3f}   {min(seconds):.3f}–{max(seconds):.3f}  {ratio:.2f}")


if __name__ == "__main__":
    main()
