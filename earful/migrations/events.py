"""The events of runs of e242c7c, which wrote only logs."""

import re
from collections.abc import Iterator
from pathlib import Path

from earful.io.json_lines import Line

_ENTRY = re.compile(r"^\d{4}-\d\d-\d\d [\d:,]+ ([A-Z]+) ", re.M)


def upgrade(folder: Path, events: list[Line]) -> list[Line]:
    """`events`, after those of each start that has a log but no `started` event."""
    covered = {event["log"] for event in events if event["event"] == "started"}
    logs = [log for log in sorted(folder.glob("log/log-*")) if log.name not in covered]
    return [event for log in logs for event in _events_in(log)] + events


def _events_in(log: Path) -> Iterator[Line]:
    """The sentences that this looks for are those of e242c7c. They do not follow today's."""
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
