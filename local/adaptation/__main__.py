"""Print shell assignments for stages.sh and, with --describe, the plan in words on stderr."""

import argparse
import math
import sys
from pathlib import Path

import torch

from earful.config.layers import read_config
from earful.data.cuts import describe_duration
from earful.errors import UserError, without_tracebacks
from earful.experiment.quality import PROBE
from earful.runtime.world import Place, join
from earful.settings import flag
from local.adaptation.cost import operations_per_second
from local.adaptation.plan import Planner, Stage
from local.adaptation.splits import find_splits
from local.plan import as_flags, print_assignments


def describe(planner: Planner) -> str:
    device = planner.device
    hardware = f"the CPU, with {torch.get_num_threads()} of its cores"
    speed = operations_per_second(device)
    if device.type == "cuda":
        hardware = f"{planner.world_size} × {torch.cuda.get_device_name(device)}"
        speed *= planner.world_size
    audio = describe_duration(planner.audio)
    transcribed = describe_duration(planner.train.seconds)
    lines = [
        f"Model: {planner.source}, with {planner.cost.parameters / 1e6:,.1f} M parameters.",
        f"Device: {hardware}.",
        f"Training audio: {audio}, of which {transcribed} is transcribed. Dev: {planner.dev.describe()}.",
    ]
    total = 0.0
    for number, stage in {
        1: planner.probe,
        2: planner.continued,
        6: planner.finetune,
        7: planner.decode,
    }.items():
        if isinstance(stage, str):
            lines.append(f"  {number}. No continued pretraining: {stage}.")
        elif stage:
            total += stage.operations / speed
            lines.append(f"  {number}. {stage.text}. About {_rough(stage.operations / speed)}.")
    will_probe = planner.probe and not (planner.folders["source"] / PROBE).exists()
    if will_probe and "output_adapter_convs" in planner.finetune.values:
        lines.append("The probe may choose another layer.")
    return "\n".join([*lines, f"Expected time: about {_rough(total)}."])


def _rough(seconds: float) -> str:
    return f"{seconds / 3600:.1f} h" if seconds > 5400 else f"{math.ceil(seconds / 60)} min"


def variables(planner: Planner) -> dict[str, str | list[str]]:
    def flags(stage: Stage | str | None) -> list[str]:
        values = stage.values if isinstance(stage, Stage) else {}
        return as_flags({name: value for name, value in values.items() if name not in planner.users_settings})

    return {
        "train": list(map(str, planner.splits.train)),
        "dev": [str(planner.splits.dev)],
        "scored": list(map(str, planner.splits.scored)),
        "is_recogniser": str(planner.is_recogniser).lower(),
        "probe_flags": flags(planner.probe),
        "continued_flags": flags(planner.continued),
        "finetune_flags": flags(planner.finetune),
    }


def named_settings(flags: list[str]) -> set[str]:
    """Those that the flags or their config files set. A flag of the plan's would override a file."""
    names = {word[2:].partition("=")[0].replace("-", "_") for word in flags if word.startswith("--")}
    parser = argparse.ArgumentParser(allow_abbrev=False, add_help=False)
    parser.add_argument("--config", type=Path, action="append", default=[])
    for file in map(read_config, parser.parse_known_args(flags)[0].config):
        names |= file.values.keys() | file.names_in_tables()
    return names


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("--data-dir", type=Path, required=True)
    parser.add_argument("--runs", required=True, help="what the folders of the runs begin with")
    for name in ("device", "world_size", "objective"):
        parser.add_argument(flag(name))
    parser.add_argument("--describe", action="store_true")
    parser.add_argument("--extra", nargs=argparse.REMAINDER, default=[], help="the user's flags for a stage")
    options = parser.parse_args()
    derived = options.data_dir / "adaptation"
    with without_tracebacks():
        planner = Planner(
            source=options.source,
            folders={name: Path(f"{options.runs}-{name}") for name in ("source", "continued", "finetune")},
            splits=find_splits(options.data_dir / "manifests", derived),
            data_dir=derived,
            device=join(Place(), options.device or "auto").device,
            world_size=int(options.world_size or 1),
            objective=options.objective or None,
            users_settings=named_settings(options.extra),
        )
        if options.objective and isinstance(reason := planner.continued, str):
            raise UserError(f"--objective has no effect, as there is no continued pretraining: {reason}.")
        if options.describe and not options.extra:  # The user's flags may change any part of it.
            print("\n== The plan", describe(planner), sep="\n", file=sys.stderr)
        print_assignments(variables(planner))


if __name__ == "__main__":
    main()
