"""Print the recogniser with the fewest errors on dev. Usage: MODEL SCORES_FOLDER [MODEL SCORES_FOLDER ...]"""

import sys
from collections import Counter
from pathlib import Path

from earful.experiment.scores import SCORES, read_scores

if __name__ == "__main__":
    # A model has a folder for each dev manifest. Characters tell more than words, and suit every script.
    errors: Counter[str] = Counter()
    for model, folder in zip(sys.argv[1::2], sys.argv[2::2], strict=True):
        scores = read_scores(Path(folder, SCORES))
        assert scores, "`earful decode` has just written it"
        errors[model] += scores["character_errors"]
    best = min(errors, key=errors.__getitem__)
    if len(errors) > 1:
        counts = "; ".join(f"{count:,} for {model}" for model, count in errors.items())
        print(f"Character errors on dev: {counts}. Going on with {best}.", file=sys.stderr)
    print(best)
