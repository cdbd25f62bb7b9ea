"""What a way to pretrain learns from a fixed count of floating-point operations. See docs/results.md.

python -m benchmarks.efficiency RUN.toml --operations 23e12 --cuts MANIFEST --phones CTM

RUN.toml is a config file of `earful pretrain`, with its data and its folder. This is that of filter banks:

preset = "small"
precision = "fp32"
manifest-dir = "unlabelled"
label-dir = "labels"
exp-dir = "exp/kaldi"
"""

import argparse
from pathlib import Path

import torch
from torch.utils.flop_counter import FlopCounterMode

from earful.batch import SAMPLE_RATE
from earful.cli.main import main as earful
from earful.config.run import RunConfig
from earful.data.plan import CropConfig
from earful.experiment.quality import PROBE, merit, read_probe, with_margin
from earful.progress import Progress
from earful.runtime.world import World
from earful.tasks.resolution import resolve
from earful.training.step import Stepper
from earful.training.trial import synthetic_batch

_CLASSES = 100
_WARMUP_SHARE = 0.08
_MEASURES = ("phone_accuracy", "abx_across", "cer")


def operations_per_update(run: RunConfig) -> int:
    """Those of the matrix products and convolutions, in both passes and in the optimiser."""
    assert isinstance(run.plan, CropConfig)
    model = run.model.with_classes(_CLASSES)
    stepper = Stepper(run.step, model.build(), model.build_optimizer(), World(torch.device("meta")))
    rows = int(run.plan.max_duration * SAMPLE_RATE) // run.plan.max_sample_size
    batch = synthetic_batch(stepper.objective, rows, run.plan.max_sample_size, _CLASSES)
    # The backward pass counts as two forward passes, as torch overcounts that of a grouped convolution.
    with FlopCounterMode(display=False) as forward:
        stepper.evaluate(batch, Progress())
    with FlopCounterMode(display=False) as optimiser:
        stepper.clip_and_step(stepper.finish_gradients(), 1)
    return 3 * run.loop.accum_grad * forward.get_total_flops() + optimiser.get_total_flops()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("config", type=Path)
    parser.add_argument("--operations", type=float, required=True)
    parser.add_argument("--cuts", action="append", required=True, help="a manifest to probe on")
    parser.add_argument("--phones", required=True)
    flags = parser.parse_args()

    run = resolve({"config": [flags.config]}, resumes=False).run
    each = operations_per_update(run)
    updates = round(flags.operations / each)
    print(f"An update takes {each / 1e9:.1f} G operations, so there are {updates:,}.", flush=True)
    length = [f"--total-updates={updates}", f"--warmup-updates={round(_WARMUP_SHARE * updates)}"]
    earful(["pretrain", f"--config={flags.config}", *length])
    earful(["probe", str(run.loop.exp_dir), f"--phones={flags.phones}", *(f"--cuts={c}" for c in flags.cuts)])

    probe = read_probe(run.loop.exp_dir / PROBE)
    assert probe
    best = {name: max(probe["layers"], key=lambda layer: merit(layer, name)) for name in _MEASURES}
    cells = [with_margin(layer, name) for name, layer in best.items()]
    print(f"| {flags.config.stem} | {flags.operations / 1e12:.0f} | {updates:,} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
