"""Print the recogniser with the fewest errors on dev. Usage: MODEL SCORES_FOLDER [MODEL SCORES_FOLDER ...]

The models come in the order in which they were adapted.
"""

import sys
from pathlib import Path

from earful.experiment.scores import SCORES, read_scores


def choose(folders: dict[str, str]) -> str:
    """By characters, which tell more than words and suit every script. The first wins a tie."""
    scores = {model: read_scores(Path(folder, SCORES)) or {} for model, folder in folders.items()}
    errors = {model: own["character_errors"] for model, own in scores.items()}
    best = min(errors, key=errors.__getitem__)
    reason = "Character errors on dev: " + "; ".join(
        f"{count:,} for {model}" for model, count in errors.items()
    )
    if any(own["cuts_trained_on"] for own in scores.values()):
        best = list(errors)[-1]
        reason = "The model of --init-from was trained on dev audio, so dev cannot choose"
    if len(errors) > 1:
        print(f"{reason}. Going on with {best}.", file=sys.stderr)
    return best


if __name__ == "__main__":
    print(choose(dict(zip(sys.argv[1::2], sys.argv[2::2], strict=True))))
