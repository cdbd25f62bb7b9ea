"""The jobs that run Earful's commands on files. They need all of its requirements."""

import time
from pathlib import Path
from unittest import mock

from benchmarks.contenders import Flags
from benchmarks.gpu.lanes import Alone
from benchmarks.pipeline import time_checkpoints
from benchmarks.synthetic import write_corpus
from earful.cli.main import main as earful
from earful.data.cuts import read_cuts
from earful.data.manifest import find_manifests
from earful.progress import Progress
from earful.settings import flag, spell
from earful.training.metrics import MetricsLogger
from earful.training.trainer import Trainer

_PRETRAINING_UPDATES, _FINETUNING_UPDATES = 150, 30
_CLIPS, _SECONDS = 40, (6.0, 17.0)
_COPIES = 60  # So that there are enough cuts of each length to fill a micro-batch.


def pretrain(flags: Flags, bare: float, speech: Path | None, folder: Path, alone: Alone) -> None:
    if speech:
        _run("prepare", {"manifest_dir": folder}, speech)
        _run("label", {"manifest_dir": folder, "label_dir": folder / "labels", "fit_duration": 100})
    else:
        write_corpus(folder, _CLIPS, *_SECONDS, copies=_COPIES)
    own = {"label_dir": folder / "labels", "max_updates": _PRETRAINING_UPDATES}
    trainer, speed = _train("pretrain", flags | own, folder, alone)
    print(f"* that is {speed / bare:.0%} of the compiled step's speed")
    with alone():
        time_checkpoints(trainer.state, folder)


def finetune(flags: Flags, folder: Path, alone: Alone) -> None:
    """From random weights, so only the times mean anything."""
    write_corpus(folder, _CLIPS, *_SECONDS, copies=_COPIES // 4)
    (manifest,) = find_manifests(folder, "train")
    audio = read_cuts([manifest]).seconds
    model = {"checkpoint": folder / "transducer/last.pt", "device": flags["device"]}
    flags = flags | {"feature_grad_mult": 0, "max_updates": _FINETUNING_UPDATES}
    _train(
        "finetune",
        flags | {"use_transducer": 1, "compile": 0, "exp_dir": folder / "transducer"},
        folder,
        alone,
    )
    for command, own in (
        ("decode", {"cuts": manifest}),
        (
            "label",
            {"manifest_dir": folder, "label_dir": folder / "new", "fit_duration": 20, "num_clusters": 10},
        ),
    ):
        with alone():
            began = time.perf_counter()
            _run(command, model | own)
            speed = audio / (time.perf_counter() - began)
        print(f"* earful {command}, loading included: {speed:,.0f} audio s/s")
    _train("finetune", flags | {"compile": 0, "exp_dir": folder / "ctc"}, folder, alone)
    _train("finetune", flags | {"compile": 1}, folder, alone)


def _train(command: str, flags: Flags, folder: Path, alone: Alone) -> tuple[Trainer, float]:
    """Times the updates alone: no compiling before them, and no validation or checkpoint after."""
    run, trainers, marks = Trainer.run, [], []

    def timed_run(trainer: Trainer) -> bool:
        trainers.append(trainer)
        with alone():
            marks.append((time.perf_counter(), 0.0))
            return run(trainer)

    def mark(_: MetricsLogger, progress: Progress) -> None:
        marks.append((time.perf_counter(), progress.audio_seconds))

    common = {"manifest_dir": folder, "exp_dir": folder / "exp", "epoch_interval": 1000, "tensorboard": 0}
    with mock.patch.object(Trainer, "run", timed_run), mock.patch.object(MetricsLogger, "advance", mark):
        _run(command, common | flags)
    speed = marks[-1][1] / (marks[-1][0] - marks[0][0])
    mode = ("compiled" if trainers[0].stepper.graphs else "eager") + ", transducer" * (
        "use_transducer" in flags
    )
    print(f"* earful {command}, {mode}, its first {len(marks) - 1} updates: {speed:,.0f} audio s/s")
    return trainers[0], speed


def _run(command: str, flags: Flags, *words: object) -> None:
    earful(
        [command, *map(str, words), *(word for name, v in flags.items() for word in (flag(name), spell(v)))]
    )
