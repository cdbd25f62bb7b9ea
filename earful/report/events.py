"""A run's events."""

from pathlib import Path

from earful.errors import UserError
from earful.experiment.folder import EVENTS, EVENTS_VERSION
from earful.io.json_lines import Line, fits, read_lines
from earful.migrations.events import upgrade as upgrade_events

_READ_KEYS: dict[str, dict[str, type]] = {
    "started": {"log": str, "manifests": list},
    "unreadable": {"cut": str, "reason": str},
}


def read_events(folder: Path) -> list[Line]:
    events = [line for line in read_lines(folder / EVENTS) if fits(line, format_version=int, event=str)]
    if any(event["format_version"] > EVENTS_VERSION for event in events):
        raise UserError(f"{folder / EVENTS} comes from a newer Earful. Upgrade it.")
    events = [event for event in events if fits(event, **_READ_KEYS.get(event["event"], {}))]
    return upgrade_events(folder, events)
