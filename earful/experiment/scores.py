"""scores.json, which `earful decode` writes."""

from pathlib import Path
from typing import Any

from earful.disk.json_lines import fits, parse_json

SCORES = "scores.json"


def read_scores(path: Path) -> dict[str, Any] | None:
    """`None` if it is absent, damaged or someone else's."""
    try:
        scores = parse_json(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None
    return scores if fits(scores, wer=(int, float), cer=(int, float), errors=int, words=int) else None
