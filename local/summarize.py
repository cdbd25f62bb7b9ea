"""Print the results of each experiment in a folder, and write their report. Usage: CORPUS EXP_DIR"""

import sys
from pathlib import Path

from earful.errors import without_tracebacks
from earful.experiment.health import final_problems
from earful.experiment.quality import MEASURES, with_margin
from earful.experiment.scores import describe_rule, wer_without_lm
from earful.report.page import write_report
from earful.report.run import Run, find_runs, is_run
from earful.runtime.console import log_to_console


def pretraining_rows(runs: list[Run]) -> list[list[str]]:
    rows = []
    for run in runs:
        losses = run.series("valid", "loss")
        if losses and run.series("valid", "trivial_accuracy"):
            loss = f"{losses[0][1]:.2f} -> {losses[-1][1]:.2f}"
            accuracies = [f"{run.latest(name):.1%}" for name in ("accuracy", "trivial_accuracy")]
            rows.append([run.name, str(run.updates), loss, *accuracies, str(run.folder / "last.pt")])
    return rows


def probe_rows(runs: list[Run]) -> list[list[str]]:
    """A run has one only if its cuts allow the choice of a layer."""
    rows = []
    for run in runs:
        best = run.best_layer
        if run.probe and best:
            name = run.probe["chosen_by"]
            values = (with_margin(each, name) for each in (best, run.probe["baseline"]))
            rows.append([run.name, str(best["layer"]), MEASURES[name].title, *values])
    return rows


def decoding_rows(runs: list[Run]) -> list[list[str]]:
    return [
        [
            run.name,
            f"{scores['wer']:.1%}" + (" *" if run.caveats(name) else ""),
            "" if (greedy := wer_without_lm(scores)) is None else f"{greedy:.1%}",
            f"{scores['cer']:.1%}",
            str(scores["words"]),
            describe_rule(scores),
            f"{run.folder}/decode/{name}",
        ]
        for run in runs
        for name, scores in run.scores.items()
    ]


def print_table(header: list[str], rows: list[list[str]]) -> None:
    if not rows:
        return
    print()
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    for row in [header, *rows]:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def summarize(corpus: str, exp_dir: Path) -> None:
    if any(map(is_run, exp_dir.glob("*/"))):
        runs = find_runs([exp_dir])
        print("\n== Results on " + ("the sample (synthetic speech)" if corpus == "sample" else corpus))
        header = ["pretraining", "updates", "valid loss", "accuracy", "trivial", "checkpoint"]
        print_table(header, pretraining_rows(runs))
        print_table(["frozen encoder", "best layer", "measure", "there", "filter banks"], probe_rows(runs))
        header = ["recogniser", "WER", "without LM", "CER", "words", "scoring rule", "hypotheses and errors"]
        print_table(header, decoding_rows(runs))
        print()
        for run in runs:
            for name in filter(run.caveats, run.scores):
                print(f"* About the WER of {run.name}, {name}: {'; '.join(run.caveats(name))}.")
        for run in runs:
            for warning in final_problems(run.lines).values() if run.has_ended else ():
                print(f"Warning about {run.name}: {warning}")
        write_report([exp_dir])


if __name__ == "__main__":
    log_to_console()
    with without_tracebacks():
        summarize(sys.argv[1], Path(sys.argv[2]))
