"""Reading the same FLAC clips from files and from shards: `python -m benchmarks.shards CORPUS`."""

import argparse
import io
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.race import describe_hardware
from benchmarks.shard_writers import Sample, write_parquet, write_shar, write_tars
from earful.cli.main import main as earful
from earful.data.cuts import CutTable, read_cuts
from earful.data.manifest import find_manifests
from earful.runtime.prefetch import prefetch

_WRITERS: dict[str, Callable[..., None]] = {
    "WebDataset": write_tars,
    "Shar": write_shar,
    "Parquet, uncompressed": partial(write_parquet, compression="none"),
}


def _prepared(source: Path, folder: Path) -> CutTable:
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        earful(["prepare", str(source), "--manifest-dir", str(folder)])
    return read_cuts(find_manifests(folder))


def _size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="a few hundred FLAC files, such as train-clean-5")
    parser.add_argument("--rounds", type=int, default=7)
    flags = parser.parse_args()
    print(describe_hardware())
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        tables = {"files": (files := _prepared(flags.corpus, root / "files"))}
        samples = list(map(Sample, map(Path, files.paths), files.texts, files.speakers, ["en"] * len(files)))
        for number, (name, write) in enumerate(_WRITERS.items()):
            write(shards := root / f"corpus{number}", "train", samples, 200)
            tables[name] = _prepared(shards, manifests := root / f"manifests{number}")
            print(f"{name}: the manifest folder is {_size(manifests) / _size(shards):.2%} of the shards")
        for workers in (1, 2):
            speeds = defaultdict(list)
            for seed in range(flags.rounds):  # In turns, and in a random order as in training.
                order = np.random.default_rng(seed).permutation(len(files)).tolist()
                for name, cuts in tables.items():
                    began = time.perf_counter()
                    for _ in prefetch(cuts.audio, order, workers):
                        pass
                    speeds[name].append(cuts.seconds / (time.perf_counter() - began))
            for name, speed in speeds.items():
                share = statistics.median(np.divide(speed, speeds["files"]))
                print(f"{workers} threads, {name}: {statistics.median(speed):,.0f} audio s/s, {share:.0%}")


if __name__ == "__main__":
    main()
