"""Seconds per training update, beside transformers and torchaudio: `python -m benchmarks.step`."""

import argparse
import statistics
from collections.abc import Callable
from functools import partial

from benchmarks import contenders
from benchmarks.contenders import MATRIX_PRODUCTS, Flags, Update, Workload
from benchmarks.race import DEVICE, Contender, describe_hardware, race
from earful.runtime.device import keep_heap

# peer -> (its update, the flags of each of our models that it is compared with)
HEATS: dict[str, tuple[Callable[..., Update], dict[str, Flags]]] = {
    "transformers": (contenders.transformers_wav2vec2, {"wav2vec 2.0 Base": {"objective": "wav2vec2"}}),
    "torchaudio": (
        contenders.torchaudio_hubert,
        {
            "HuBERT Base": {},
            "Zipformer Base": {"encoder": "zipformer"},
            "Zipformer Base, fbank": {"encoder": "zipformer", "frontend": "fbank"},
        },
    ),
}


OBJECTIVES = (
    {"data2vec 2.0": "data2vec2"},
    {"wav2vec 2.0": "wav2vec2", "WavLM": "wavlm"},
    {"BEST-RQ": "bestrq", "DinoSR": "dinosr"},
)


def _with_kept_heap(build: Callable[[Workload], Update], load: Workload) -> Update:
    keep_heap()
    return build(load)


def run_heat(peer: str, load: Workload, rounds: int, compile: bool, tuned: bool) -> None:
    build, models = HEATS[peer]
    peers: dict[str, Contender] = {peer: partial(build, load)}
    if tuned and load.device.type == "cpu":
        peers[f"{peer}, our malloc setting"] = partial(_with_kept_heap, build, load)
    if compile:
        peers[f"{peer}, compiled"] = partial(build, load, compile=True)
        models = models | {f"{name}, compiled": flags | {"compile": True} for name, flags in models.items()}
    ours = {name: partial(contenders.earful, load, flags) for name, flags in models.items()}
    times = race({"matrix": partial(contenders.matrix_products, load), **peers, **ours}, rounds)
    median = {name: statistics.median(seconds) for name, seconds in times.items()}
    rate = MATRIX_PRODUCTS * 2 * contenders.matrix_size(load) ** 3 / median["matrix"]
    print(f"\nA matrix product runs at {rate / 1e9:,.0f} GFLOP/s.")
    for name in [*peers, *ours]:
        line = f"{name:<34}{median[name]:7.3f} s ({min(times[name]):.3f}–{max(times[name]):.3f})"
        if name in ours:
            operations = contenders.useful_operations(load, models[name])
            ratios = ", ".join(f"{median[rival] / median[name]:.2f} ×" for rival in peers)
            share = operations / median[name] / rate
            line += f"  {ratios};  {operations / 1e9:,.0f} GFLOP, {share:.0%} of that rate"
        print(line, flush=True)


def compare_objectives(load: Workload, rounds: int, compile: bool) -> None:
    """In heats with HuBERT, as all together would take over 24 GB."""
    print("\nThe objectives at Base size, with the cost of a target beside HuBERT's.")
    for heat in OBJECTIVES:
        objectives = {"HuBERT": "hubert"} | heat
        models = {
            name: {"objective": objective, "compile": compile} for name, objective in objectives.items()
        }
        times = race(
            {name: partial(contenders.earful, load, flags) for name, flags in models.items()}, rounds
        )
        median = {name: statistics.median(seconds) for name, seconds in times.items()}
        pace = {name: contenders.targets(load, flags) / median[name] for name, flags in models.items()}
        for name, seconds in times.items():
            print(
                f"{name:<34}{median[name]:7.3f} s ({min(seconds):.3f}–{max(seconds):.3f})  "
                f"{load.rows * load.seconds / median[name]:,.1f} audio s/s, {pace[name]:,.0f} targets/s, "
                f"{pace['HuBERT'] / pace[name]:.2f} ×",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=8)
    parser.add_argument("--precision", choices=("bf16", "fp32"), default="bf16")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--peers", nargs="*", choices=HEATS, default=list(HEATS))
    parser.add_argument("--objectives", type=int, choices=(0, 1), default=1, help="compare ours too")
    parser.add_argument("--compile", action="store_true", help="also time every model compiled")
    parser.add_argument(
        "--untuned", action="store_true", help="save memory: no peers with our malloc setting"
    )
    flags = parser.parse_args()
    load = Workload(flags.rows, flags.seconds, DEVICE, flags.precision)
    print(f"{load.rows} × {load.seconds:g} s, {load.precision}, {describe_hardware()}; medians and ranges")
    for peer in flags.peers:
        run_heat(peer, load, flags.rounds, flags.compile, not flags.untuned)
    if flags.objectives:
        compare_objectives(load, flags.rounds, flags.compile)


if __name__ == "__main__":
    main()
