"""A run's events. For a start from before events.jsonl, they are recovered from its log."""

import re
from collections.abc import Iterator
from pathlib import Path

from earful.errors import UserError
from earful.experiment.folder import EVENTS, EVENTS_VERSION
from earful.io.json_lines import Line, fits, read_lines

_ENTRY = re.compile(r"^\d{4}-\d\d-\d\d [\d:,]+ ([A-Z]+) ", re.M)
_READ_KEYS: dict[str, dict[str, type]] = {
    "started": {"log": str, "manifests": list},
    "unreadable": {"cut": str, "reason": str},
}


def read_events(folder: Path) -> list[Line]:
    events = [line for line in read_lines(folder / EVENTS) if fits(line, format_version=int, event=str)]
    if any(event["format_version"] > EVENTS_VERSION for event in events):
        raise UserError(f"{folder / EVENTS} comes from a newer Earful. Upgrade it.")
    events = [event for event in events if fits(event, **_READ_KEYS.get(event["event"], {}))]
    covered = {event["log"] for event in events if event["event"] == "started"}
    older = [log for log in sorted(folder.glob("log/log-*")) if log.name not in covered]
    return [event for log in older for event in _recovered(log)] + events


def _recovered(log: Path) -> Iterator[Line]:
    """These are the sentences of commit e242c7c. They do not follow today's."""
    _, *parts = _ENTRY.split(log.read_text(encoding="utf-8", errors="replace"))
    entries = list(zip(parts[::2], map(str.strip, parts[1::2]), strict=True))
    listed = (text.removeprefix("Manifests: ") for _, text in entries if text.startswith("Manifests: "))
    yield {"event": "started", "manifests": next(listed, "").removesuffix(".").split(", ")}
    for level, text in entries:
        if found := re.fullmatch(r"Skipping cut (.*?), as (.*)\.", text, re.S):
            yield {"event": "unreadable", "cut": found[1], "reason": found[2]}
        elif level == "ERROR":
            if "updates were non-finite" in text:
                yield {"event": "diverged"}
            yield {"event": "failed", "message": text}
