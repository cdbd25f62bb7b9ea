"""How time and memory grow with a corpus: `python -m benchmarks.scale`.

Each command runs in a process of its own, on synthetic data in a temporary folder.
"""

import argparse
import gzip
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.synthetic import write_clip
from earful.data.label_folder import write_labels

_FILE_SECONDS = 12
_ALL_COPIES = ("--keep-repeats", 1)  # The files are links to one clip.
# getrusage would count this process's memory too, as it stood at the fork.
_WITH_PEAK_MEMORY = """from earful.cli.main import main
main()
print(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0])"""
_TEXT = "AS MUCH TEXT AS THREE SECONDS OF SPEECH HOLD"


def measure(title: str, *arguments: object) -> None:
    began, before = time.perf_counter(), os.times()
    command = [sys.executable, "-c", _WITH_PEAK_MEMORY, *map(str, arguments)]
    kilobytes = int(subprocess.check_output(command).split()[-1])
    seconds, after = time.perf_counter() - began, os.times()
    cpu = after.children_user + after.children_system - before.children_user - before.children_system
    print(f"{title:<60}{seconds:8.1f} s {cpu:8.1f} s of CPU {kilobytes / 2**10:8,.0f} MB", flush=True)


def audit_and_label(folder: Path, hours: float) -> None:
    clip = write_clip(folder / "clip.flac", _FILE_SECONDS)
    (folder / "audio").mkdir()
    for number in range(round(hours * 3600 / _FILE_SECONDS)):
        (folder / f"audio/{number}.flac").hardlink_to(clip)
    measure(f"prepare, {hours:g} h", "prepare", folder / "audio", "--manifest-dir", folder, *_ALL_COPIES)
    measure(f"label, {hours:g} h", "label", "--manifest-dir", folder, "--label-dir", folder / "labels")


def write_cuts(folder: Path, count: int) -> None:
    """All are stretches of one file, of 2 to 4 s so that their labels fit a small disk."""
    clip = write_clip(folder / f"{'long-name-' * 6}.flac", _FILE_SECONDS)
    sources, rng = [{"type": "file", "channels": [0], "source": str(clip)}], np.random.default_rng(0)
    frames = rng.integers(101, 200, count).tolist()

    def name(number: int) -> str:
        return f"{number % 7000:04}-{number // 100:06}-{number:08}"

    with gzip.open(folder / "large_cuts_train.jsonl.gz", "wt", 1) as lines:
        for number, length in enumerate(frames):
            id, language = name(number), f"language{(number % 7000 // 100).bit_length()}"
            cut = {"id": id, "type": "MonoCut", "start": 0, "duration": length / 50, "channel": 0}
            said = {
                "start": 0,
                "duration": length / 50,
                "text": _TEXT,
                "speaker": id[:4],
                "language": language,
            }
            cut |= {"supervisions": [said], "recording": {"id": id, "sources": sources}}
            lines.write(json.dumps(cut) + "\n")
    labels = rng.integers(100, size=200)
    labelled = ((name(number), labels[:length]) for number, length in enumerate(frames))
    write_labels(folder / "labels", labelled, {"num_clusters": 100, "label_rate": 50, "source": {}})


def start_up(folder: Path, count: int) -> None:
    """Eight languages of very different sizes, balanced."""
    if not (folder / "labels/info.json").exists():
        write_cuts(folder, count)
    for command, own in (("pretrain", ["--label-dir", folder / "labels"]), ("finetune", [])):
        with tempfile.TemporaryDirectory() as exp_dir:
            run = [command, "--preset", "tiny", "--manifest-dir", folder, "--exp-dir", exp_dir, *own]
            run += ["--corpus-temperature", 0.5]
            title = f"{command}, {count:,} cuts:"
            measure(f"{title} index, one update, validation", *run, "--max-updates", 1)
            measure(f"{title} resumed, one update, validation", *run, "--max-updates", 2, "--num-workers", 8)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hours", type=float, nargs="*", default=[2, 20])
    parser.add_argument("--cuts", type=int, nargs="*", default=[1_500_000, 15_000_000])
    parser.add_argument("--keep", type=Path, help="a folder in which the cuts and their indexes stay")
    flags = parser.parse_args()
    for benchmark, sizes in ((audit_and_label, flags.hours), (start_up, flags.cuts)):
        for size in sizes:
            with tempfile.TemporaryDirectory() as scratch:
                folder = (
                    flags.keep.resolve() / str(size)
                    if flags.keep and benchmark is start_up
                    else Path(scratch)
                )
                folder.mkdir(parents=True, exist_ok=True)
                benchmark(folder, size)


if __name__ == "__main__":
    main()
