"""The study's training runs. Each is an `earful` command on one thread, and is made only once."""

import hashlib
import json
import os
import shlex
import subprocess
import sys
import time
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

import lhotse

from earful import atomic
from earful.data.manifest import find_manifests

MINUTES = (10, 45)  # Of labelled audio, at most: the dev speakers are taken out first.
_DEV_SPEAKERS = 4
_RATES = (1e-3, 2.5e-3, 6e-3)
_PRECISION = ("--precision", "fp32")  # The same on any CPU, and at this size as fast as bf16.


@dataclass(frozen=True)
class Runs:
    folder: Path
    preset: str
    updates: int
    finetune_updates: int

    def earful(self, name: str, *arguments: object) -> None:
        """`name` is that of its log, and of the record that it is done and how long it took."""
        command = [sys.executable, "-m", "earful", *map(str, arguments)]
        record, log = (self.folder / "steps" / f"{name}.{kind}" for kind in ("json", "log"))
        if record.exists():
            if json.loads(record.read_text())["command"] != command[3:]:
                raise SystemExit(f"{record} was made with other settings. Give another --out.")
            return
        print(f"{name}: earful {shlex.join(command[3:])}", flush=True)
        log.parent.mkdir(parents=True, exist_ok=True)
        began = time.monotonic()
        with log.open("a") as file:
            done = subprocess.run(
                command, stdout=file, stderr=file, env=os.environ | {"OMP_NUM_THREADS": "1"}
            )
        status = self.folder / name / "status"  # A trainer that was asked to stop exits with 0.
        if done.returncode or (status.exists() and status.read_text() != "finished\n"):
            raise SystemExit(f"{name} did not finish. See {log}; the same command resumes.")
        atomic.write_json(record, {"command": command[3:], "seconds": time.monotonic() - began})

    def prepare(self, labelled: Path, unlabelled: Path) -> None:
        for name, source in (("labelled", labelled), ("unlabelled", unlabelled)):
            self.earful(name, "prepare", source, "--manifest-dir", self.folder / name)
        if not find_manifests(self.folder / "labelled", "test"):
            raise SystemExit(f"{labelled} needs a train and a test split.")
        train = [
            cut
            for path in find_manifests(self.folder / "labelled", "train")
            for cut in lhotse.load_manifest(path)
        ]
        dev_speakers = sorted({cut.supervisions[0].speaker for cut in train}, key=_shuffled)
        dev_speakers = dev_speakers[: min(_DEV_SPEAKERS, len(dev_speakers) // 2)]
        lhotse.CutSet([c for c in train if c.supervisions[0].speaker in dev_speakers]).to_file(
            self.folder / "dev.jsonl"
        )
        rest = sorted(
            (c for c in train if c.supervisions[0].speaker not in dev_speakers), key=lambda c: _shuffled(c.id)
        )
        for minutes in MINUTES:
            ends = accumulate(cut.duration for cut in rest)
            subset = [cut for cut, end in zip(rest, ends, strict=True) if end <= 60 * minutes]
            lhotse.CutSet(subset).to_file(self.folder / f"{minutes}.jsonl")

    def label(self, name: str, *flags: object) -> Path:
        out = self.folder / f"labels-{name}"
        self.earful(
            out.name,
            "label",
            "--manifest-dir",
            self.folder / "unlabelled",
            "--label-dir",
            out,
            "--num-clusters",
            100,
            *flags,
        )
        return out

    def pretrain(self, name: str, seed: int, *flags: object) -> Path:
        length = ("--max-updates" if "zipformer" in flags else "--total-updates", self.updates)
        data = ("--manifest-dir", self.folder / "unlabelled", "--exp-dir", self.folder / name)
        self.earful(
            name, "pretrain", "--preset", self.preset, "--seed", seed, *_PRECISION, *data, *length, *flags
        )
        return self.folder / name / "last.pt"

    def finetune(self, name: str, minutes: int, seed: int, updates: int, *flags: object) -> dict[str, Any]:
        """Try each rate, and score on the test split only the one that the dev speakers prefer."""
        data = ("--train-cuts", self.folder / f"{minutes}.jsonl", "--valid-cuts", self.folder / "dev.jsonl")
        flags = ("--max-duration", 20, *flags)  # CTC leaves its plateau after so many updates, not seconds.
        dev = {}
        for rate in _RATES:
            run = f"{name}-{minutes}min-lr{rate:g}"
            schedule = ("--lr", rate, "--total-updates", updates, "--epoch-interval", 20, "--seed", seed)
            self.earful(
                run, "finetune", "--exp-dir", self.folder / run, *_PRECISION, *data, *schedule, *flags
            )
            dev[run] = self._decode(run, "dev", self.folder / "dev.jsonl")["cer"]
        best = min(dev, key=dev.__getitem__)
        test = self._decode(best, "test", find_manifests(self.folder / "labelled", "test")[0])
        return {"run": best, "dev_cer": dev[best], "cer": test["cer"], "wer": test["wer"]}

    def _decode(self, run: str, split: str, cuts: Path) -> dict[str, Any]:
        out = self.folder / run / "decode" / split
        self.earful(
            f"{run}-{split}", "decode", "--exp-dir", self.folder / run, "--cuts", cuts, "--out-dir", out
        )
        return json.loads((out / "scores.json").read_text())


def _shuffled(name: str) -> bytes:
    return hashlib.sha256(name.encode()).digest()
