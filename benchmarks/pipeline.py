"""What surrounds the step, on real audio: `python -m benchmarks.pipeline CORPUS`."""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import torch

from benchmarks import contenders
from benchmarks.race import DEVICE, describe_hardware, race
from earful.audio.inspection import clips_of
from earful.audio.reading import read_audio
from earful.batch import SAMPLE_RATE
from earful.cli.main import main as earful
from earful.config.layers import Defaults
from earful.data.cuts import CutTable, read_cuts
from earful.data.loader import CroppingLoader
from earful.data.manifest import find_manifests
from earful.data.plan import CropConfig
from earful.decoding.transcriber import SearchConfig, Transcriber
from earful.experiment.folder import LAST, CheckpointConfig, Experiment
from earful.inference import InferenceConfig
from earful.interop.sources import open_model
from earful.labeling.clustering import nearest
from earful.labeling.features import mfcc_features
from earful.progress import Progress
from earful.runtime.device import keep_heap
from earful.training.checkpointing import ModelAverage, RunState, Saver
from earful.training.metrics import MetricsLogger
from earful.training.trial import wait_for

_PUBLIC_MODEL = "facebook/wav2vec2-base-960h"
_WARM_UP, _SAVES = 2, 3


def trainer(cuts: CutTable, folder: Path) -> None:
    """`earful pretrain` itself, which pauses after each update for one of the bare step."""
    load = contenders.Workload(7, 12.5, DEVICE, "bf16")
    bare = contenders.earful(load, {"objective": "wav2vec2"})
    laps: list[tuple[float, float, float]] = []  # Audio so far; when the update ended; when the next began.

    def take_turn(_: MetricsLogger, progress: Progress) -> None:
        wait_for(DEVICE)
        ended = time.perf_counter()
        bare()
        wait_for(DEVICE)
        laps.append((progress.audio_seconds, ended, time.perf_counter()))

    flags = "--objective wav2vec2 --accum-grad 1 --encoder-layerdrop 0 --precision bf16 --max-updates 14"
    flags += " --compile 0"
    with mock.patch.object(MetricsLogger, "advance", take_turn):
        earful(["pretrain", "--manifest-dir", str(folder), "--exp-dir", str(folder / "exp"), *flags.split()])
    first, *timed = laps[_WARM_UP - 1 :]
    bare_seconds = sum(resumed - ended for _, ended, resumed in timed)
    real = (timed[-1][0] - first[0]) / (timed[-1][2] - first[2] - bare_seconds)
    fixed = len(timed) * load.rows * load.seconds / bare_seconds
    print(f"Trainer: {real:.2f} audio s/s; bare step: {fixed:.2f}; {fixed / real - 1:+.1%} time per second")


def checkpoint(cuts: CutTable, folder: Path) -> None:
    load = contenders.Workload(1, 1, DEVICE, "bf16")
    stepper, average = contenders.stepper(load, {}), ModelAverage(1)
    contenders.updates(stepper, load)()
    average.sample(stepper.objective.state_dict, 1)
    time_checkpoints(RunState(stepper, average, {"settings": {}, "data": {}}, 1), folder)


def time_checkpoints(state: RunState, folder: Path) -> None:
    saver, laps = Saver(Experiment(folder, CheckpointConfig()), state), []
    for updates in range(_SAVES):
        state.progress, began = Progress(updates), time.perf_counter()
        saver.save([])
        copied = time.perf_counter()
        saver.wait()
        laps.append((copied - began, time.perf_counter() - copied))
    first, (stall, write) = laps[0][0], map(statistics.median, zip(*laps[1:], strict=True))
    print(
        f"* a checkpoint of {(folder / LAST).stat().st_size / 1e9:.1f} GB: training stands still for "
        f"{stall:.2f} s ({first:.2f} s the first time), {stall / write:.0%} of the {write:.2f} s write"
    )


def loader(cuts: CutTable, folder: Path) -> None:
    with torch.device("meta"):
        drawer = Defaults.of({"objective": "wav2vec2"}).run.model.build().target_drawer()
    loader = CroppingLoader(cuts.take(cuts.samples >= 2 * SAMPLE_RATE), drawer, CropConfig())
    plan = [planned for epoch in range(3) for planned in loader.plan(0, epoch)]
    for loader.workers in (1, 2):
        began = time.perf_counter()
        seconds = sum(batch.seconds for share in loader.updates(plan) for batch in share.batches)
        print(f"Loader, {loader.workers} workers: {seconds / (time.perf_counter() - began):,.0f} audio s/s")


def mfcc(cuts: CutTable, folder: Path) -> None:
    """Reading, features and the nearest of 100 clusters, on one thread."""
    threads, centroids = torch.get_num_threads(), torch.randn(100, 39)
    torch.set_num_threads(1)
    began = time.perf_counter()
    for frames in mfcc_features(workers=0).extract(map(cuts.clip, range(len(cuts)))):
        nearest(centroids, frames)
    print(f"MFCC labelling on one core: {cuts.seconds / (time.perf_counter() - began):,.0f} × real time")
    torch.set_num_threads(threads)


def _our_transcriber(paths: list[str]) -> Callable[[], object]:
    transcriber = Transcriber(
        open_model(Path(_PUBLIC_MODEL)),
        Path(_PUBLIC_MODEL),
        SearchConfig(),
        InferenceConfig(precision="fp32"),
    )

    def run() -> list[str]:
        with clips_of(paths) as clips:
            return [hypothesis.text for hypothesis in transcriber.transcribe(clips)]

    return run


def _their_transcriber(paths: list[str], kept_heap: bool) -> Callable[[], object]:
    """One file at a time: padding would change this model's words."""
    from transformers import pipeline

    if kept_heap:
        keep_heap()
    recogniser = pipeline("automatic-speech-recognition", _PUBLIC_MODEL, device=DEVICE)
    return lambda: [recogniser(read_audio(path)) for path in paths]


def transcribe(cuts: CutTable, folder: Path) -> None:
    some = cuts.take(np.arange(0, len(cuts), max(1, len(cuts) // 12)))
    paths = list(some.paths)
    field = {
        "Earful": partial(_our_transcriber, paths),
        "transformers": partial(_their_transcriber, paths, False),
        "transformers, our malloc setting": partial(_their_transcriber, paths, True),
    }
    median = {name: statistics.median(times) for name, times in race(field, rounds=3, warm_up=1).items()}
    for name, seconds in median.items():
        print(f"Transcribing {some.describe()}, {name}: {seconds:.1f} s, {seconds / median['Earful']:.2f} ×")


def main() -> None:
    parts = {part.__name__: part for part in (loader, mfcc, transcribe, checkpoint, trainer)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", help="training audio, such as LibriSpeech's train-clean-5")
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    flags = parser.parse_args()
    print(describe_hardware())
    with tempfile.TemporaryDirectory() as folder:
        earful(["prepare", flags.corpus, "--manifest-dir", folder])
        for name in flags.only:
            parts[name](read_cuts(find_manifests(Path(folder), "train")), Path(folder))


if __name__ == "__main__":
    main()
