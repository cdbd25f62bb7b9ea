"""Peak memory of an update, above weights, gradients and optimiser state: `python -m benchmarks.memory`.

The base line is the peak of an update on a single short clip. On a CPU this is the process's resident
memory, so it includes what the allocator wastes.
"""

import argparse
import multiprocessing
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from benchmarks import contenders
from benchmarks.contenders import Update, Workload
from benchmarks.race import DEVICE, describe_hardware
from benchmarks.step import HEATS
from earful.training.trial import peak_memory

_UPDATES = 2  # The optimiser's state exists only after the first.


def _peak(build: Callable[[Workload], Update], load: Workload) -> int:
    update = build(load)
    for _ in range(_UPDATES):
        update()
    return peak_memory(load.device)


def measure(build: Callable[[Workload], Update], load: Workload) -> float:
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        base, peak = (pool.apply(_peak, (build, size)) for size in (replace(load, rows=1, seconds=0.5), load))
    return (peak - base) / 2**30


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=7)
    parser.add_argument("--seconds", type=float, default=12.5)
    flags = parser.parse_args()
    load = Workload(flags.rows, flags.seconds, DEVICE, "bf16")
    print(f"{load.rows} × {load.seconds:g} s, bf16, {describe_hardware()}")
    for peer, (build, models) in HEATS.items():
        theirs = measure(build, load)
        print(f"{peer:<26}{theirs:6.2f} GiB", flush=True)
        for name, model in models.items():
            ours = measure(partial(contenders.earful, flags=model), load)
            print(f"{name:<26}{ours:6.2f} GiB, {ours / theirs:.2f} of that", flush=True)


if __name__ == "__main__":
    main()
