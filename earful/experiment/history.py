"""What a run has recorded about itself: its status, its metrics and its events."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from earful.io.json_lines import Line


@dataclass(frozen=True, kw_only=True)
class History:
    status: str
    lines: Sequence[Line]  # Of metrics.jsonl.
    events: Sequence[Line] = ()  # Of all its starts.
    probe: dict[str, Any] | None = None  # What `earful probe` found in its last.pt.

    @property
    def has_ended(self) -> bool:
        return self.status in ("finished", "unusable")

    @cached_property
    def updates(self) -> int:
        return max((line["update"] for line in self.lines), default=0)

    @cached_property
    def has_teacher(self) -> bool:
        """An EMA teacher's targets move with the model, so the loss is lowest when they collapse."""
        return any("teacher_decay" in line for line in self.lines)

    def latest_line(self, split: str) -> Line:
        return next((line for line in reversed(self.lines) if line["split"] == split), {})

    def series(self, split: str, metric: str) -> list[tuple[int, float]]:
        """(update, value) pairs. A value that was not finite is stored as null, and is left out."""
        lines = (line for line in self.lines if line["split"] == split)
        return [(line["update"], line[metric]) for line in lines if line.get(metric) is not None]

    def latest(self, metric: str) -> float | None:
        """From validation if that has the metric, and otherwise from training."""
        points = self.series("valid", metric) or self.series("train", metric)
        return points[-1][1] if points else None

    def every(self, kind: str) -> list[Line]:
        return [event for event in self.events if event["event"] == kind]

    def since_start(self, kind: str) -> Line | None:
        """The last such event, unless the run was started again after it."""
        events = [event for event in self.events if event["event"] in (kind, "started")]
        return events[-1] if events and events[-1]["event"] == kind else None

    @property
    def failure(self) -> str | None:
        if self.status != "failed":
            return None
        return (self.since_start("failed") or {}).get("message", "See its log.")
