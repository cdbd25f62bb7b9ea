"""Print the results of each experiment in a folder. Usage: CORPUS EXP_DIR"""

import json
import math
import sys
from pathlib import Path

from earful.training.metrics import read_metrics


def pretraining_rows(exp_dir: Path) -> list[list[str]]:
    rows = []
    for path in sorted(exp_dir.glob("*/metrics.jsonl")):
        lines = [
            line for line in read_metrics(path) if line["split"] == "valid" and "trivial_accuracy" in line
        ]
        if lines:
            first, last = (
                {name: math.nan if x is None else x for name, x in lines[i].items()} for i in (0, -1)
            )
            loss = f"{first['loss']:.2f} -> {last['loss']:.2f}"
            accuracies = [f"{last[name]:.1%}" for name in ("accuracy", "trivial_accuracy")]
            rows.append(
                [path.parent.name, str(last["update"]), loss, *accuracies, str(path.with_name("last.pt"))]
            )
    return rows


def decoding_rows(exp_dir: Path) -> list[list[str]]:
    rows = []
    for path in sorted(exp_dir.glob("*/decode/*/scores.json")):
        scores = json.loads(path.read_text())
        rates = [f"{scores[name]:.1%}" for name in ("wer", "cer")]
        rows.append([path.parents[2].name, *rates, str(scores["words"]), str(path.parent)])
    return rows


def print_table(header: list[str], rows: list[list[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    for row in [[""] * len(header), header, *rows] if rows else []:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def summarize(corpus: str, exp_dir: Path) -> None:
    if any(exp_dir.glob("*/metrics.jsonl")):
        print("\n== Results on " + ("the sample (synthetic speech)" if corpus == "sample" else corpus))
        header = ["pretraining", "updates", "valid loss", "accuracy", "trivial", "checkpoint"]
        print_table(header, pretraining_rows(exp_dir))
        print_table(["recogniser", "WER", "CER", "words", "hypotheses and errors"], decoding_rows(exp_dir))
        print(f"\nCurves: tensorboard --logdir {exp_dir}")


if __name__ == "__main__":
    summarize(sys.argv[1], Path(sys.argv[2]))
