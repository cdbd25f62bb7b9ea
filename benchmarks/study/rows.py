"""One row of the table: an encoder's labels, pretraining, frozen scores and fine-tuning."""

import json
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

from benchmarks.study.corpus import MINUTES, shorten
from benchmarks.study.steps import Result, Steps
from benchmarks.study.trials import TRIALS, Trial
from earful.data.manifest import find_manifests

Item = TypeVar("Item")
Outcome = TypeVar("Outcome")
Flags = tuple[object, ...]

_PRECISION = ("--precision", "fp32")  # The same on any CPU, and at this size as fast as bf16.
_TEACHER_LAYER = 6
_ARCHITECTURES: dict[str, Flags] = {
    "transformer": (),
    "zipformer": ("--encoder", "zipformer", "--frontend", "fbank"),
}
_FULL_RATES = {"transformer": ("--lr", 2e-3), "zipformer": ("--base-lr", 0.045)}  # As from scratch.
_LENGTH_FLAGS = {"transformer": "--total-updates", "zipformer": "--max-updates"}


def side_by_side(function: Callable[[Item], Outcome], items: Iterable[Item]) -> dict[Item, Outcome]:
    """`Steps` limits how many really run."""
    items = list(items)
    with ThreadPoolExecutor(max(1, len(items))) as pool:
        return dict(zip(items, pool.map(function, items), strict=True))


@dataclass(frozen=True)
class Rows:
    steps: Steps
    phones: Path
    preset: str
    teacher: str
    teacher_minutes: float | None
    teacher_updates: int | None
    teacher_precision: str
    updates: int | None
    finetune_updates: int | None

    def row(self, row: str, seed: int, first: Result | None = None) -> Result:
        """`first` is the row's result with another seed, whose choice of trials then stands."""
        result = self.frozen(row, seed)
        for minutes in MINUTES:
            key = f"{minutes}min"
            result[key] = self.finetuned(row, seed, minutes, first[key]["trial"] if first else None)
        return result

    def frozen(self, row: str, seed: int) -> Result:
        """The figures of the best layer, and those of filter banks as `baseline`."""
        name, folder = f"{row}-{seed}-frozen", self.steps.folder
        checkpoint, out = self.pretrained(row.replace("scratch", "hubert"), seed), folder / f"{name}.json"
        cuts = [word for path in find_manifests(folder / "unlabelled") for word in ("--cuts", path)]
        flags = ("--phones", self.phones, "--untrained", int(row.endswith("scratch")), *_PRECISION)
        self.steps.earful(name, "probe", checkpoint, *cuts, *flags, "--out", out)
        probe = json.loads(out.read_text())
        if probe["chosen_by"] != "phone_accuracy":
            raise SystemExit(f"The study needs the phone probe. {' '.join(probe['notes'])}")
        return probe["layers"][probe["best_layer"] - 1] | {"baseline": probe["baseline"]}

    def pretrained(self, row: str, seed: int) -> Path:
        name, (kind, method), folder = f"{row}-{seed}", row.split("-"), self.steps.folder
        audio, updates = folder / "unlabelled", self.updates
        flags: Flags
        if method == "wav2vec2":
            flags = ("--objective", "wav2vec2")
        elif method == "hubert":
            flags = ("--label-dir", self.labels("mfcc", audio))
        elif method == "iteration2":
            first = self.pretrained(f"{kind}-hubert", seed)
            layer = self.frozen(f"{kind}-hubert", seed)["layer"]
            flags = ("--label-dir", self.labels(name, audio, "--checkpoint", first, "--layer", layer))
            flags += ("--init-from", first, *_FULL_RATES[kind])
        else:
            audio, labels = self.teacher_labels()
            flags, updates = ("--label-dir", labels), self.teacher_updates or updates
        flags += (_LENGTH_FLAGS[kind], updates) if updates else ()
        run = ("--manifest-dir", audio, "--exp-dir", folder / name, "--seed", seed, *_PRECISION)
        self.steps.earful(name, "pretrain", "--preset", self.preset, *_ARCHITECTURES[kind], *run, *flags)
        return folder / name / "last.pt"

    def teacher_labels(self) -> tuple[Path, Path]:
        """The manifests that the teacher labels, and its labels."""
        audio = self.steps.folder / "unlabelled"
        if minutes := self.teacher_minutes:
            part = self.steps.folder / "for-the-teacher"
            self.steps.once(part.name, ["take", f"{minutes:g}"], partial(shorten, audio, part, minutes))
            audio = part
        flags = ("--checkpoint", self.teacher, "--layer", _TEACHER_LAYER, "--fit-duration", 900)
        return audio, self.labels("teacher", audio, *flags, "--precision", self.teacher_precision)

    def labels(self, name: str, audio: Path, *flags: object) -> Path:
        out = self.steps.folder / f"labels-{name}"
        flags = ("--num-clusters", 100, "--normalize-features", 1, *flags)
        self.steps.earful(out.name, "label", "--manifest-dir", audio, "--label-dir", out, *flags)
        return out

    def finetuned(self, row: str, seed: int, minutes: int, chosen: str | None) -> Result:
        """Of the trials, only the one that the dev speakers prefer is scored on the test split."""
        trials = [trial for trial in TRIALS[row][minutes] if chosen in (None, trial.name)]
        runs = side_by_side(partial(self.finetune, row, seed, minutes), trials)
        dev = {
            trial: self._decode(run, "dev", self.steps.folder / "dev.jsonl")["cer"]
            for trial, run in runs.items()
        }
        best = min(dev, key=dev.__getitem__)
        test = self._decode(runs[best], "test", find_manifests(self.steps.folder / "labelled", "test")[0])
        scores = {"dev_cer": dev[best], "cer": test["cer"], "wer": test["wer"]}
        return {"trial": best.name, "dev_cers": {trial.name: cer for trial, cer in dev.items()}, **scores}

    def finetune(self, row: str, seed: int, minutes: int, trial: Trial) -> str:
        name, folder = f"{row}-{seed}-{minutes}min-{trial.name}", self.steps.folder
        kind, method = row.split("-")
        start = (
            ("--preset", self.preset, *_ARCHITECTURES[kind])
            if method == "scratch"
            else ("--pretrained-dir", self.pretrained(row, seed))
        )
        data = ("--train-cuts", folder / f"{minutes}.jsonl", "--valid-cuts", folder / "dev.jsonl")
        run = ("--exp-dir", folder / name, "--seed", seed, "--epoch-interval", 100, *_PRECISION)
        masks, schedule = trial.masks(method == "scratch"), trial.flags(self.finetune_updates)
        self.steps.earful(name, "finetune", *start, *masks, *data, *schedule, *run)
        return name

    def _decode(self, run: str, split: str, cuts: Path) -> Result:
        exp = self.steps.folder / run
        out = exp / "decode" / split
        self.steps.earful(
            f"{run}-{split}", "decode", "--exp-dir", exp, "--cuts", cuts, "--out-dir", out, *_PRECISION
        )
        return json.loads((out / "scores.json").read_text())
