"""Pretrain small encoders, and measure them frozen and fine-tuned. The same command again resumes.

Every choice is made on dev speakers. A model from scratch gets the same choice of rates, and twice
the updates.
"""

import argparse
import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from threading import Lock
from typing import Any

import torch

from benchmarks.study.frozen import Phones
from benchmarks.study.runs import MINUTES, Runs
from earful import atomic
from earful.data.cuts import read_cuts
from earful.data.manifest import find_manifests
from earful.labeling.phones import read_ctm

Result = dict[str, Any]
_ARCHITECTURES = {"transformer": (), "zipformer": ("--encoder", "zipformer", "--frontend", "fbank")}
_ROWS = ("transformer-hubert", "transformer-wav2vec2", "zipformer-hubert", "zipformer-iteration2")
_WITH_TEACHER = "zipformer-teacher"  # Marked in the table: that teacher has seen transcripts.


class Study:
    def __init__(self, runs: Runs, phones: Phones, teacher: str) -> None:
        self.runs, self.phones, self.teacher = runs, phones, teacher
        self.mfcc = runs.label("mfcc")
        self._seeded = Lock()  # An untrained network is drawn from torch's one generator.

    def frozen(self, name: str, measure: Callable[[], Result]) -> Result:
        path = self.runs.folder / "steps" / f"{name}-frozen.json"
        with self._seeded:
            if not path.exists():
                atomic.write_json(path, measure())
        return json.loads(path.read_text())

    def encoder(self, row: str, seed: int) -> Path:
        architecture, kind = row.split("-")
        flags: tuple[object, ...] = ("--label-dir", self.mfcc)
        if kind == "wav2vec2":
            flags = ("--objective", "wav2vec2")
        elif kind == "teacher":
            flags = ("--label-dir", self.runs.label("teacher", "--checkpoint", self.teacher, "--layer", 6))
        elif kind == "iteration2":
            first = self.encoder(f"{architecture}-hubert", seed)
            flags = ("--label-dir", self.runs.label(f"{row}-{seed}", "--checkpoint", first))
        return self.runs.pretrain(f"{row}-{seed}", seed, *_ARCHITECTURES[architecture], *flags)

    def row(self, row: str, seed: int) -> Result:
        name, (architecture, kind), runs = f"{row}-{seed}", row.split("-"), self.runs
        scratch = kind == "scratch"
        checkpoint = self.encoder(f"{architecture}-hubert" if scratch else row, seed)
        result = self.frozen(name, partial(self.phones.of_model, checkpoint, untrained=scratch))
        head_first = ("--freeze-finetune-updates", runs.finetune_updates // 10, "--lr-mult", "ctc=10")
        flags = (
            ("--preset", runs.preset, *_ARCHITECTURES[architecture])
            if scratch
            else ("--pretrained-dir", checkpoint, *head_first)
        )
        updates = runs.finetune_updates * (2 if scratch else 1)
        return result | {f"{n}min": runs.finetune(name, n, seed, updates, *flags) for n in MINUTES}

    def rows(self, names: list[str], seed: int, jobs: int) -> dict[str, Result]:
        with ThreadPoolExecutor(jobs) as pool:
            # Other rows build on these, and two processes must not share a run.
            firsts = sorted({f"{name.partition('-')[0]}-hubert" for name in names})
            list(pool.map(partial(self.encoder, seed=seed), firsts))
            results = pool.map(partial(self.row, seed=seed), names)
            return {f"{name}, seed {seed}": result for name, result in zip(names, results, strict=True)}


def table(results: dict[str, Result]) -> str:
    lines = [["Encoder", "PNMI", "Phone probe", *(f"CER / WER, {minutes} min" for minutes in MINUTES)]]
    lines.append(["---"] * len(lines[0]))
    for name, result in results.items():
        tuned = (result.get(f"{minutes}min") for minutes in MINUTES)
        rates = [f"{scores['cer']:.1%} / {scores['wer']:.1%}" if scores else "" for scores in tuned]
        name += " (its teacher saw transcripts)" * name.startswith(_WITH_TEACHER)
        lines.append([name, f"{result['pnmi']:.3f}", f"{result['probe_test']:.1%}", *rates])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.study", description=__doc__)
    parser.add_argument("--labelled", type=Path, required=True, help="a corpus with a train and a test split")
    parser.add_argument("--unlabelled", type=Path, required=True)
    parser.add_argument(
        "--phones", type=Path, required=True, help="a CTM file for some of the unlabelled audio"
    )
    parser.add_argument("--out", type=Path, default=Path("exp/study"))
    parser.add_argument("--rows", nargs="+", choices=[*_ROWS, _WITH_TEACHER], default=[*_ROWS, _WITH_TEACHER])
    parser.add_argument(
        "--seeds",
        nargs="+",
        type=int,
        default=[42, 43],
        help="all rows get the first; the best row the others",
    )
    parser.add_argument("--teacher", default="facebook/wav2vec2-base-960h")
    parser.add_argument("--preset", choices=("tiny", "small"), default="small")
    parser.add_argument("--updates", type=int, default=10_000)
    parser.add_argument("--finetune-updates", type=int, default=1500)
    parser.add_argument("--jobs", type=int, default=2, help="runs at a time, each on one thread")
    flags = parser.parse_args()
    torch.set_num_threads(1)

    runs = Runs(flags.out, flags.preset, flags.updates, flags.finetune_updates)
    runs.prepare(flags.labelled, flags.unlabelled)
    phones = Phones(read_cuts(find_manifests(flags.out / "unlabelled")), read_ctm(flags.phones))
    study = Study(runs, phones, flags.teacher)
    baseline = {row: f"{row.partition('-')[0]}-scratch" for row in flags.rows}
    first_seed, *other_seeds = flags.seeds
    results = {"MFCC": study.frozen("mfcc", phones.of_mfcc)}
    results |= study.rows([*dict.fromkeys(baseline.values()), *flags.rows], first_seed, flags.jobs)
    if own := [row for row in flags.rows if row != _WITH_TEACHER]:
        best = min(own, key=lambda row: results[f"{row}, seed {first_seed}"][f"{MINUTES[-1]}min"]["dev_cer"])
        for seed in other_seeds:
            results |= study.rows([baseline[best], best], seed, flags.jobs)
    atomic.write_json(flags.out / "results.json", results)
    print(f"\n{table(results)}\nThe frozen figures of a scratch row are the untrained network's.")


if __name__ == "__main__":
    main()
