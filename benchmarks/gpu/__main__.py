"""The GPU tests and benchmarks, in under 9 minutes and one file."""

import argparse
import logging
import os
import platform
import signal
import subprocess
import sys
import tempfile
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch

from benchmarks import contenders
from benchmarks.contenders import Workload
from benchmarks.gpu import steps
from benchmarks.gpu.lanes import Alone, Job, run_jobs
from earful.config import Values
from earful.errors import UserError
from earful.models.zipformer.config import ZipformerConfig
from earful.training.device import choose_dtype
from earful.training.world import Place, join

_SECONDS = 510
_CLIP, _PEERS_ROWS = 12.5, 7
_ROWS_ON_8_GPUS = {"transformer": 28, "zipformer": 48}  # The published updates.
_GIB_FOR_THOSE = 30
_ZIPFORMER = {"encoder": "zipformer", "frontend": "fbank"}
_LONGEST_OUTPUT = 12_000  # Characters of each job's.


def pretraining(
    flags: Values, loads: list[Workload], speech: Path | None, folder: Path, alone: Alone
) -> None:
    logger = logging.getLogger("earful")  # Its console needs tqdm, which a bare machine lacks.
    logger.setLevel(logging.DEBUG)
    logger.addHandler(logging.StreamHandler())
    load = loads[0]
    stepper, speed = steps.bare_step(flags, loads, alone)
    steps.print_kernels(stepper, load, alone)
    del stepper
    if "objective" in flags:
        return
    if "encoder" not in flags:
        steps.under_ddp(flags, load, alone)
    if _has_all_requirements():
        from benchmarks.gpu import commands

        run = {"max_duration": load.rows * load.seconds, "accum_grad": 1, "compile": 1}
        commands.pretrain(flags | run | {"device": load.device.type}, speed, speech, folder, alone)


def finetuning(flags: Values, load: Workload, folder: Path, alone: Alone) -> None:
    if _has_all_requirements():
        from benchmarks.gpu import commands

        run = {"max_duration": max(load.rows * load.seconds, 40), "accum_grad": 1}
        commands.finetune(flags | run | {"device": load.device.type}, folder, alone)


def _has_all_requirements() -> bool:
    if not (present := find_spec("lhotse") is not None):
        print("* The commands are left out: they need `pip install -r requirements.txt`.")
    return present


def plan_jobs(device: torch.device, memory: float, speech: Path | None, folder: Path) -> list[Job]:
    """The longest first. Their memory is estimated generously from docs/performance.md."""
    precision = {torch.bfloat16: "bf16", torch.float16: "fp16"}.get(choose_dtype("auto", device), "fp32")
    small, size = Workload(_PEERS_ROWS, _CLIP, device, precision), dict[str, object]()
    hubert, zipformer = (
        replace(small, rows=rows if memory >= _GIB_FOR_THOSE else rows // 3)
        for rows in _ROWS_ON_8_GPUS.values()
    )
    if device.type == "cpu":
        small, size = replace(small, rows=2, seconds=2), {"preset": "tiny"}
        hubert = zipformer = replace(small, rows=8)

    def pretrain(title: str, flags: Values, loads: list[Workload], gib_per_row: float) -> Job:
        work = partial(pretraining, size | flags, loads, speech, folder / title.split()[0])
        return Job(title, work, 4 + gib_per_row * loads[0].rows)

    stacks = ZipformerConfig().stacks()
    distinct = [index for index, stack in enumerate(stacks) if stack not in stacks[:index]]
    return [
        pretrain("Zipformer Base on filter banks", _ZIPFORMER, [zipformer], 0.22),
        *(
            Job(
                f"Compiling its stack {index + 1}", partial(steps.fill_cache, _ZIPFORMER, index, zipformer), 3
            )
            for index in distinct
            if device.type == "cuda" and (os.cpu_count() or 1) > len(distinct) + 2
        ),
        pretrain("HuBERT Base", {}, [hubert, small], 0.4),
        Job("Tests, compiled", partial(steps.tests, "compiled"), 1),
        Job("Tests, eager", partial(steps.tests, "not compiled"), 1),
        Job(
            "Fine-tuning and decoding", partial(finetuning, size, replace(small, rows=16), folder / "asr"), 9
        ),
        Job(
            "transformers, wav2vec 2.0 Base", partial(steps.peer, contenders.transformers_wav2vec2, small), 11
        ),
        Job("torchaudio, HuBERT Base", partial(steps.peer, contenders.torchaudio_hubert, small), 14),
        pretrain("wav2vec 2.0 Base", {"objective": "wav2vec2"}, [small], 0.4),
    ]


def write_report(path: Path, endings: dict[str, str], folder: Path) -> str:
    """Return its summary: the lines that jobs marked with a star."""
    summary, details = [_describe_machine()], []
    for number, (title, ending) in enumerate(endings.items()):
        file = folder / str(number)
        output = file.read_text(errors="replace") if file.exists() else ""
        summary += [f"\n{title}: {ending}", *(line for line in output.splitlines() if line.startswith("* "))]
        details.append(f"\n==== {title}\n{output[-_LONGEST_OUTPUT:]}")
    path.write_text("\n".join([*summary, *details]), encoding="utf-8")
    return "\n".join(summary)


def _describe_machine() -> str:
    def ask(command: str) -> str:
        done = subprocess.run(command, shell=True, cwd=Path(__file__).parent, capture_output=True, text=True)
        return done.stdout.strip() or "unknown"

    return (
        f"Earful {ask('git describe --always --dirty')}, torch {torch.__version__}, Python "
        f"{platform.python_version()}, {os.cpu_count()} cores\nGPUs: "
        + ask("nvidia-smi --query-gpu=name,memory.total,driver_version --format=csv,noheader")
    )


def main() -> None:
    parser = argparse.ArgumentParser("benchmarks/gpu.sh", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu-report.txt"))
    parser.add_argument("--speech", type=Path, help="a corpus for the trainer, in place of synthetic FLAC")
    parser.add_argument("--seconds", type=float, default=_SECONDS, help="jobs are cut short after this long")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="cpu only tries the script")
    flags = parser.parse_args()
    try:
        device = join(Place(), flags.device).device
        flags.out.touch()
    except (UserError, OSError) as error:
        sys.exit(f"Error: {error}")
    memory = 0.9 * torch.cuda.mem_get_info()[0] / 2**30 if device.type == "cuda" else 20
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "4")  # For each job.
    os.environ.setdefault(
        "CUBLAS_WORKSPACE_CONFIG", ":4096:8"
    )  # Tests turn on --deterministic 1 mid-process.
    for number in (signal.SIGTERM, signal.SIGHUP):  # So that no job is left behind.
        signal.signal(number, lambda *_: sys.exit(1))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        jobs = plan_jobs(device, memory, flags.speech and flags.speech.resolve(), folder)
        endings = run_jobs(jobs, memory, os.cpu_count() or 1, flags.seconds, folder)
        print(f"\n{write_report(flags.out, endings, folder)}\n\nThe report is {flags.out}.")
    if any(not ending.startswith(("done", "FAILED")) for ending in endings.values()):
        print(
            "Some jobs ran out of time. A second run finds their graphs in torch's cache, and gets further."
        )
    sys.exit(any(ending.startswith("FAILED") for ending in endings.values()))


if __name__ == "__main__":
    main()
