"""What one compiled update costs on a GPU, and how long an H100 would take: `python -m benchmarks.gpu_cost`.

It needs a GPU, or a mock of one whose kernels do nothing. With a mock, it measures the host's time.
"""

import argparse
import statistics
import time
import warnings
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

import torch

from benchmarks import contenders
from benchmarks.contenders import Flags, Update, Workload
from benchmarks.launches import Launch, recording
from earful.config.layers import read_config
from earful.config.tags import PRESET_FOLDER
from earful.progress import Progress
from earful.runtime.environment import configure_torch
from earful.training.compile import compile_model
from earful.training.graphs import graphs_compiled
from earful.training.trial import release_memory

# The flags, and the seconds of audio that each of 8 GPUs takes in an update of the base preset.
MODELS: dict[str, tuple[Flags, float]] = {
    "HuBERT": ({}, 350),
    "base-fast": (read_config(PRESET_FOLDER / "base-fast.toml").values, 350),
    "wav2vec2": ({"objective": "wav2vec2"}, 700),
    "Zipformer": ({"encoder": "zipformer", "frontend": "fbank"}, 600),
}
_CLIP_SECONDS = 12.5
_UPDATES = 24  # A multiple of ScaledAdam's period, and enough to average over the regularisers' draws.
# The Zipformer's schedules are over after a tenth of a run. Before that, its regularisers act more often.
_PHASES = {"as a run begins": Progress(), "later in a run": Progress(audio_seconds=1e9)}

# An H100's ceilings, and what it measured with commit e242c7c. docs/performance.md has the method.
_BYTES_PER_SECOND, _FLOPS_PER_SECOND = 3.0e12, 784e12
_MEASURED_FLOPS_PER_SECOND = {"attention": 170e12, "grouped": 238e12, "depthwise": 2.7e12}
_SLOWDOWN = {"product": 1.35, "generated": 1.35, "other": 1.71}
_SECONDS_PER_LAUNCH = 1.3e-6


def h100_seconds(launch: Launch) -> float:
    if launch.kind in _MEASURED_FLOPS_PER_SECOND:
        return _SECONDS_PER_LAUNCH + launch.flops / _MEASURED_FLOPS_PER_SECOND[launch.kind]
    at_ceiling = max(launch.bytes / _BYTES_PER_SECOND, launch.flops / _FLOPS_PER_SECOND)
    return _SECONDS_PER_LAUNCH + _SLOWDOWN[launch.kind] * at_ceiling


def measure(model: str, compile: bool, listed: int) -> None:
    flags, seconds = MODELS[model]
    load = Workload(round(seconds / _CLIP_SECONDS), _CLIP_SECONDS, torch.device("cuda"), "bf16")
    stepper = contenders.stepper(load, flags | {"compile": compile})
    # On the device already. A GPU fetches its batch while the host goes on, but a mock has the host copy it.
    batch = contenders.noise(stepper, load).map(torch.Tensor.cuda)
    print(f"{model} Base, {load.rows} × {load.seconds} s")
    if compile:
        began, before = time.monotonic(), graphs_compiled()
        sample = contenders.noise(stepper, replace(load, rows=load.rows // 3))
        compile_model(stepper, sample, iter([batch]), Progress(), cache=None)
        print(
            f"  Compiled and checked {graphs_compiled() - before} graphs in {time.monotonic() - began:.0f} s."
        )
    for phase, progress in list(_PHASES.items())[: 1 + (flags.get("encoder") == "zipformer")]:
        release_memory()
        torch.cuda.reset_peak_memory_stats()
        update = contenders.updates_on(stepper, batch, progress)
        measured, waits = _median_seconds(update), _waits(update)
        with recording() as launches:
            for _ in range(_UPDATES):
                update()
        estimate = sum(map(h100_seconds, launches)) / _UPDATES
        print(
            f"  Per update, {phase}:\n"
            f"    {len(launches) / _UPDATES:,.0f} launches, {waits:g} waits, "
            f"{sum(launch.bytes for launch in launches) / _UPDATES / 1e9:.1f} GB moved, "
            f"{sum(launch.flops for launch in launches) / _UPDATES / 1e12:.2f} TFLOP\n"
            f"    peak memory {torch.cuda.max_memory_allocated() / 2**30:.1f} GiB in use, "
            f"{torch.cuda.max_memory_reserved() / 2**30:.1f} GiB reserved\n"
            f"    measured here: {1000 * measured:.1f} ms\n"
            f"    estimated for an H100: {1000 * estimate:.1f} ms, or {seconds / estimate:,.0f} audio s/s",
            flush=True,
        )
        _list_largest(launches, listed)


def _median_seconds(update: Update) -> float:
    """Of the means over several updates, which differ in their draws."""
    laps = []
    for _ in range(5):
        began = time.perf_counter()
        for _ in range(_UPDATES):
            update()
        torch.cuda.synchronize()
        laps.append((time.perf_counter() - began) / _UPDATES)
    return statistics.median(laps)


def _waits(update: Update) -> float:
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        for _ in range(_UPDATES):
            update()
        torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(warning.message) for warning in caught) / _UPDATES


def _list_largest(launches: Sequence[Launch], count: int) -> None:
    calls, seconds = Counter[str](), defaultdict[str, float](float)
    for launch in launches:
        for name in (f"all of the kind {launch.kind}", f"{launch.name} ({launch.kind})"):
            calls[name] += 1
            seconds[name] += h100_seconds(launch)
    for name in sorted(seconds, key=seconds.__getitem__, reverse=True)[:count]:
        print(f"    {1000 * seconds[name] / _UPDATES:6.2f} ms {calls[name] / _UPDATES:6.1f} × {name[:110]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--eager", action="store_true", help="do not compile")
    parser.add_argument("--largest", type=int, default=12, help="kinds of launch to list, by estimated time")
    flags = parser.parse_args()
    configure_torch()
    if not torch.cuda.is_available():
        parser.error("torch finds no GPU. See docs/development.md for the mock of one.")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    for model in flags.models:
        measure(model, not flags.eager, flags.largest)


if __name__ == "__main__":
    main()
