"""scores.json of earlier versions, brought up to the current one."""

from pathlib import Path
from typing import Any

from earful.io.identity import digest_of
from earful.io.json_lines import fits

Stored = dict[str, Any]


def upgrade(scores: Stored) -> Stored:
    return scores if "format_version" in scores else _from_version_1(scores)


def _from_version_1(scores: Stored) -> Stored:
    """It named its inputs by their paths, and could be tuned on the cuts that it scored."""
    settings = scores["settings"] if fits(scores, settings=dict) else {}
    inputs = scores["inputs"] if fits(scores, inputs=dict) else {}  # 7a55758 has them, and e242c7c does not.
    paths = {name: settings[name] for name in ("cuts", "tune_on", "lm") if fits(settings, **{name: str})}
    return scores | {
        "format_version": 2,
        "scoring_rule": "the model's own",
        "update": None,
        "inputs": inputs,
        "places": {name: digest_of([str(Path(path).resolve())]) for name, path in paths.items()},
        "tuned_on_scored_cuts": _names_the_same_cuts(inputs) or _names_the_same_cuts(settings),
    }


def _names_the_same_cuts(table: Stored) -> bool:
    return fits(table, cuts=str, tune_on=str) and table["cuts"] == table["tune_on"]
