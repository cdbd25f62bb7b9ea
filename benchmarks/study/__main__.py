"""Pretrain small encoders, and measure them frozen and fine-tuned. The same command again resumes.

Every choice is made on dev speakers. A model from scratch gets its own trials, some of them longer.
"""

import argparse
from functools import partial
from pathlib import Path

from benchmarks.study.corpus import MINUTES, split_labelled
from benchmarks.study.rows import Rows, side_by_side
from benchmarks.study.steps import Result, Steps
from earful.io import atomic
from earful.settings import flag

_OWN = ("transformer-hubert", "transformer-wav2vec2", "zipformer-hubert", "zipformer-iteration2")
_WITH_TEACHER = "zipformer-teacher"  # Marked in the table: that teacher has seen transcripts.


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.study", description=__doc__)
    add = parser.add_argument
    add("--labelled", type=Path, required=True, help="a corpus with a train and a test split")
    add("--unlabelled", type=Path, required=True)
    add("--phones", type=Path, required=True, help="a CTM file for some of the unlabelled audio")
    add("--out", type=Path, default=Path("exp/study"))
    add("--rows", nargs="+", choices=[*_OWN, _WITH_TEACHER], default=[*_OWN, _WITH_TEACHER])
    add("--seeds", nargs="+", type=int, default=[42, 43], help="all rows get the first; the best the others")
    add("--teacher", default="facebook/wav2vec2-base-960h")
    add("--teacher-minutes", type=float, help="of the audio that the teacher's row uses; default: all")
    add("--teacher-updates", type=int, help="of that row's pretraining; default: as for the others")
    add("--teacher-precision", choices=("fp32", "bf16"), default="fp32")
    add("--preset", choices=("tiny", "small"), default="small")
    add("--updates", type=int, help="of pretraining; default: the preset's")
    add("--finetune-updates", type=int, help="default: as in trials.py")
    add("--jobs", type=int, default=2, help="runs at a time, each on one thread")
    flags = parser.parse_args()
    for name in ("teacher", "teacher_minutes", "teacher_updates", "teacher_precision"):
        if getattr(flags, name) != parser.get_default(name) and _WITH_TEACHER not in flags.rows:
            parser.error(f"{flag(name)} has no effect without the row {_WITH_TEACHER}.")
    return flags


def prepare(flags: argparse.Namespace) -> Rows:
    steps = Steps(flags.out, flags.jobs)
    for name in ("labelled", "unlabelled"):
        steps.earful(name, "prepare", getattr(flags, name), "--manifest-dir", flags.out / name)
    steps.once("split", ["split"], partial(split_labelled, flags.out / "labelled", flags.out))
    return Rows(
        steps,
        flags.phones,
        flags.preset,
        flags.teacher,
        flags.teacher_minutes,
        flags.teacher_updates,
        flags.teacher_precision,
        flags.updates,
        flags.finetune_updates,
    )


def measure(rows: Rows, names: list[str], seeds: list[int]) -> dict[str, Result]:
    baselines = {name: f"{name.partition('-')[0]}-scratch" for name in names}
    ordered = dict.fromkeys(row for name in names for row in (baselines[name], name))
    first = side_by_side(partial(rows.row, seed=seeds[0]), ordered)
    results = {"filter banks": first[names[0]]["baseline"]}
    results |= {f"{name}, seed {seeds[0]}": result for name, result in first.items()}
    best = min(
        [name for name in names if name != _WITH_TEACHER] or names,
        key=lambda name: sum(first[name][f"{minutes}min"]["dev_cer"] for minutes in MINUTES),
    )
    repeats = [(name, seed) for seed in seeds[1:] for name in (baselines[best], best)]
    again = side_by_side(lambda repeat: rows.row(*repeat, first[repeat[0]]), repeats)
    return results | {f"{name}, seed {seed}": result for (name, seed), result in again.items()}


def table(results: dict[str, Result]) -> str:
    lines = [["Encoder", "PNMI", "Phone probe", *(f"CER / WER, {minutes} min" for minutes in MINUTES)]]
    lines.append(["---"] * len(lines[0]))
    for name, result in results.items():
        tuned = (result.get(f"{minutes}min") for minutes in MINUTES)
        rates = [f"{scores['cer']:.1%} / {scores['wer']:.1%}" if scores else "" for scores in tuned]
        name += " (its teacher saw transcripts)" * name.startswith(_WITH_TEACHER)
        lines.append([name, f"{result['pnmi']:.3f}", f"{result['phone_accuracy']:.1%}", *rates])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def main() -> None:
    flags = parse_flags()
    rows = prepare(flags)
    results = measure(rows, flags.rows, flags.seeds)
    minutes = rows.steps.minutes()
    atomic.write(flags.out / "results.json", results)
    print(f"\n{table(results)}\nThe frozen figures of a scratch row are the untrained network's.")
    print(f"The steps took {sum(minutes.values()):.0f} minutes on one thread; {flags.out}/steps has each.")


if __name__ == "__main__":
    main()
