"""scores.json, which `earful decode` writes."""

from pathlib import Path
from typing import Any

from earful.io.json_lines import fits, parse_json

SCORES = "scores.json"
SCORES_VERSION = 2  # 1 has no such key, and names neither its rule nor its update.


def read_scores(path: Path) -> dict[str, Any] | None:
    """`None` if it is absent, damaged or someone else's."""
    try:
        scores = parse_json(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None
    return scores if fits(scores, wer=(int, float), cer=(int, float), errors=int, words=int) else None


def describe_rule(scores: dict[str, Any]) -> str:
    return str(scores.get("scoring_rule", "the model's own"))


def caveats(scores: dict[str, Any]) -> list[str]:
    """What must be said wherever its WER is shown."""
    found = []
    if fits(left_out := scores.get("left_out", {}), cuts=int, seconds=(int, float)) and left_out["cuts"]:
        found.append(f"{left_out['cuts']:,} cuts of {left_out['seconds']:,.0f} s in all are left out")
    if fits(scores, references_seen_by_lm=int, utterances=int) and scores["references_seen_by_lm"]:
        found.append(
            f"the language model has seen {scores['references_seen_by_lm']:,} of the "
            f"{scores['utterances']:,} references, to judge by its n-grams"
        )
    if "format_version" not in scores and _was_tuned_on_itself(scores):
        found.append("the weights were tuned on the same cuts, which flatters it")
    return found


def _was_tuned_on_itself(scores: dict[str, Any]) -> bool:
    tables = (scores.get(name, {}) for name in ("inputs", "settings"))
    return any(fits(table, cuts=str, tune_on=str) and table["cuts"] == table["tune_on"] for table in tables)
