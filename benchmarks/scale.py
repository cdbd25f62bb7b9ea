"""How time and memory grow with a corpus: `python -m benchmarks.scale`.

Each command runs in a process of its own, on synthetic data in a temporary folder.
"""

import argparse
import gzip
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.synthetic import write_clip
from earful.data.label_folder import write_labels

_FILE_SECONDS = 12
# getrusage would count this process's memory too, as it stood at the fork.
_WITH_PEAK_MEMORY = """from earful.cli.main import main
main()
print(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0])"""
_TEXT = " ".join(["A TRANSCRIPT AS LONG AS THOSE OF LIBRISPEECH"] * 4)


def measure(title: str, *arguments: object) -> None:
    began = time.perf_counter()
    command = [sys.executable, "-c", _WITH_PEAK_MEMORY, *map(str, arguments)]
    kilobytes = int(subprocess.check_output(command).split()[-1])
    print(f"{title:<52}{time.perf_counter() - began:8.1f} s {kilobytes / 2**10:8,.0f} MB", flush=True)


def audit_and_label(folder: Path, hours: float) -> None:
    clip = write_clip(folder / "clip.flac", _FILE_SECONDS)
    (folder / "audio").mkdir()
    for number in range(round(hours * 3600 / _FILE_SECONDS)):
        (folder / f"audio/{number}.flac").hardlink_to(clip)
    measure(f"prepare, {hours:g} h", "prepare", folder / "audio", "--manifest-dir", folder)
    measure(f"label, {hours:g} h", "label", "--manifest-dir", folder, "--label-dir", folder / "labels")


def start_up(folder: Path, count: int) -> None:
    """All cuts are stretches of one file, of 2 to 4 s so that their labels fit a small disk."""
    source = {
        "type": "file",
        "channels": [0],
        "source": str(write_clip(folder / f"{'long-name-' * 6}.flac", _FILE_SECONDS)),
    }
    rng = np.random.default_rng(0)
    frames = rng.integers(101, 200, count).tolist()

    def name(number: int) -> str:
        return f"{number % 7000:04}-{number // 100:06}-{number:08}"

    with gzip.open(folder / "large_cuts_train.jsonl.gz", "wt", 1) as lines:
        for number, length in enumerate(frames):
            id = name(number)
            cut = {"id": id, "type": "MonoCut", "start": 0, "duration": length / 50, "channel": 0}
            words = [{"start": 0, "text": _TEXT, "speaker": id[:4]}]
            print(
                json.dumps(cut | {"supervisions": words, "recording": {"id": id, "sources": [source]}}),
                file=lines,
            )
    labels = rng.integers(100, size=200)
    labelled = ((name(number), labels[:length]) for number, length in enumerate(frames))
    write_labels(folder / "labels", labelled, {"num_clusters": 100, "label_rate": 50, "source": {}})

    run = ["pretrain", "--preset", "tiny", "--manifest-dir", folder, "--label-dir", folder / "labels"]
    run += ["--exp-dir", folder / "exp"]
    measure(f"{count:,} cuts: index, in a dry run", *run, "--dry-run", 1)
    measure(f"{count:,} cuts: one update, validation and exit", *run, "--max-updates", 1)
    measure(f"{count:,} cuts: the same, resumed with 8 workers", *run, "--max-updates", 2, "--num-workers", 8)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hours", type=float, nargs="*", default=[2, 20])
    parser.add_argument("--cuts", type=int, nargs="*", default=[3000, 300_000, 3_000_000])
    flags = parser.parse_args()
    for benchmark, sizes in ((audit_and_label, flags.hours), (start_up, flags.cuts)):
        for size in sizes:
            with tempfile.TemporaryDirectory() as folder:
                benchmark(Path(folder), size)


if __name__ == "__main__":
    main()
