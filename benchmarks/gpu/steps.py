"""The jobs on noise. They need only torch, torchaudio, transformers and pytest."""

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch

from benchmarks import contenders
from benchmarks.contenders import Flags, Update, Workload
from benchmarks.gpu.lanes import Alone
from earful.models.zipformer.attention import position_table
from earful.progress import ForwardContext, Progress
from earful.runtime.world import Place, connect, leave
from earful.training.compile import compile_model
from earful.training.graphs import Graphs
from earful.training.step import Stepper
from earful.training.trial import peak_memory, wait_for

_ROUNDS, _UPDATES_PER_ROUND = 5, 3
_PROFILED_KERNELS = 12


def time_update(title: str, update: Update, load: Workload, alone: Alone) -> float:
    """Print and return the audio seconds per second."""
    for _ in range(_UPDATES_PER_ROUND):
        update()
    laps = []
    if load.device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    with alone():
        for _ in range(_ROUNDS):
            wait_for(load.device)
            began = time.perf_counter()
            for _ in range(_UPDATES_PER_ROUND):
                update()
            wait_for(load.device)
            laps.append((time.perf_counter() - began) / _UPDATES_PER_ROUND)
    lap, audio = statistics.median(laps), load.rows * load.seconds
    memory = peak_memory(load.device) / 2**30
    print(f"* {title}, {audio:g} s: {1000 * lap:,.0f} ms, {audio / lap:,.0f} audio s/s, {memory:.1f} GiB")
    torch.cuda.empty_cache()
    return audio / lap


def peer(build: Callable[..., Update], load: Workload, alone: Alone) -> None:
    time_update("eager", build(load), load, alone)
    time_update("compiled", build(load, compile=True), load, alone)


def bare_step(flags: Flags, loads: list[Workload], alone: Alone) -> tuple[Stepper, float]:
    """Eager, then compiled as the trainer does it. Returns the speed on the first, largest load."""
    stepper = contenders.stepper(loads[0], flags)

    for load in loads:
        time_update("eager", contenders.updates(stepper, load), load, alone)
    stepper.config = replace(stepper.config, compile=True)
    sample = contenders.noise(stepper, replace(loads[0], rows=max(2, loads[0].rows // 3)))
    compile_model(
        stepper, sample, (contenders.noise(stepper, load) for load in loads), Progress(), cache=None
    )
    speeds = [time_update("compiled", contenders.updates(stepper, load), load, alone) for load in loads]
    return stepper, speeds[0]


def print_kernels(stepper: Stepper, load: Workload, alone: Alone) -> None:
    update = contenders.updates(stepper, load)
    with alone(), torch.profiler.profile() as profiler:
        update()
        wait_for(load.device)
    kernels = [row for row in profiler.key_averages() if row.device_type == torch.autograd.DeviceType.CUDA]
    kernels = [row for row in kernels if not row.is_user_annotation]
    busy = sum(row.device_time_total for row in kernels) / 1000
    print(f"One update has {sum(row.count for row in kernels):,} kernels, of {busy:.1f} ms. The longest:")
    for row in sorted(kernels, key=lambda row: -row.device_time_total)[:_PROFILED_KERNELS]:
        print(f"  {row.device_time_total / 1000:6.2f} ms {row.count:4} × {row.key[:90]}")


def under_ddp(flags: Flags, load: Workload, alone: Alone) -> None:
    """One rank, so it shows that NCCL and DDP work with the graphs, and what they cost the host."""
    with tempfile.TemporaryDirectory() as folder:
        world = connect(Place(rendezvous=Path(folder, "meet").as_uri()), load.device)
        stepper = contenders.stepper(load, flags | {"compile": True}, world)
        title = f"compiled, under DDP and {torch.distributed.get_backend()} at world size 1"
        time_update(title, contenders.updates(stepper, load), load, alone)
        leave(world)


def fill_cache(flags: Flags, index: int, load: Workload, alone: Alone) -> None:
    """Compile one stack of the Zipformer, which its own job then finds in torch's cache."""
    stepper = contenders.stepper(load, flags)
    encoder = stepper.objective.get_submodule("backbone.encoder")
    stack, device = encoder.get_submodule(f"stacks.{index}"), load.device
    x = torch.randn(load.rows, load.frames, 1, device=device, requires_grad=True)
    table = position_table(load.frames, stack.config.pos_dim, device)  # type: ignore[union-attr, arg-type]
    for costliest in (True, False):
        with Graphs(stack).in_use():
            with torch.autocast(device.type, stepper.dtype, enabled=stepper.dtype != torch.float32):
                output = stack(
                    x,
                    None,
                    table,
                    torch.ones(load.rows, 1, 2, device=device),
                    ForwardContext(Progress(), costliest=costliest),
                )
            output.sum().backward()


def tests(selection: str, alone: Alone) -> None:
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "-k", selection]
    sys.exit(subprocess.run([*command, "tests/test_gpu.py"], cwd=Path(__file__).parents[2]).returncode)
