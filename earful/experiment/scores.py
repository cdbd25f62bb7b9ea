"""scores.json, which `earful decode` writes."""

from pathlib import Path
from typing import Any

from earful.io.json_lines import fits, read_json
from earful.migrations.scores import upgrade

SCORES = "scores.json"
SCORES_VERSION = 2


def read_scores(path: Path) -> dict[str, Any] | None:
    """`None` if it is absent, damaged or someone else's."""
    scores = read_json(path)
    if not fits(scores, wer=(int, float), cer=(int, float), errors=int, words=int):
        return None
    return upgrade(scores)


def describe_rule(scores: dict[str, Any]) -> str:
    return str(scores.get("scoring_rule"))


def caveats(scores: dict[str, Any]) -> list[str]:
    """What must be said wherever its WER is shown."""
    found = []
    if fits(scores, cuts_trained_on=int) and scores["cuts_trained_on"]:
        found.append(f"the training manifests had the audio of {scores['cuts_trained_on']:,} of its cuts")
    left_out = scores.get("left_out", {})
    if fits(left_out, cuts=int, seconds=(int, float)) and left_out["cuts"]:
        found.append(f"{left_out['cuts']:,} cuts of {left_out['seconds']:,.0f} s in all are left out")
    if fits(scores, rejected_entries=int) and scores["rejected_entries"]:
        found.append(f"it lacks {scores['rejected_entries']:,} entries that `earful prepare` rejected")
    if fits(scores, references_seen_by_lm=int, utterances=int) and scores["references_seen_by_lm"]:
        found.append(
            f"the language model has seen {scores['references_seen_by_lm']:,} of the "
            f"{scores['utterances']:,} references, to judge by its n-grams"
        )
    if scores.get("tuned_on_scored_cuts"):
        found.append("the weights were tuned on the same cuts, which flatters it")
    return found


def wer_without_lm(scores: dict[str, Any]) -> float | None:
    """The greedy one, of a decoding with a language model."""
    greedy = scores.get("without_lm", {})
    return greedy["wer"] if fits(greedy, wer=(int, float)) else None
