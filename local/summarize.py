"""Print the validation results of each experiment in a folder. Usage: CORPUS EXP_DIR"""

import math
import sys
from pathlib import Path

from earful.training.metrics import read_metrics


def summarize(corpus: str, exp_dir: Path) -> None:
    rows = [["experiment", "updates", "valid loss", "accuracy", "trivial", "checkpoint"]]
    for path in sorted(exp_dir.glob("*/metrics.jsonl")):
        lines = [line for line in read_metrics(path) if line["split"] == "valid"]
        if lines:
            first, last = (
                {name: math.nan if x is None else x for name, x in lines[i].items()} for i in (0, -1)
            )
            loss = f"{first['loss']:.2f} -> {last['loss']:.2f}" if len(lines) > 1 else f"{last['loss']:.2f}"
            accuracies = [f"{last[name]:.1%}" for name in ("accuracy", "trivial_accuracy")]
            rows.append(
                [path.parent.name, str(last["update"]), loss, *accuracies, str(path.with_name("last.pt"))]
            )
    if len(rows) == 1:
        return
    print("\n== Results on " + ("the sample (synthetic speech)" if corpus == "sample" else corpus))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
    print(f"\nThe loss is the first validation's, then the last's. Curves: tensorboard --logdir {exp_dir}")


if __name__ == "__main__":
    summarize(sys.argv[1], Path(sys.argv[2]))
