"""What a run tells its user: metrics, log lines, and a progress bar on a terminal."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from tqdm import tqdm

from earful.experiment.metrics import MetricsLog, by_group
from earful.progress import Progress

logger = logging.getLogger(__name__)

Item = TypeVar("Item")

_HEADLINES = (
    "loss",
    "accuracy",
    "explained_variance",
    "best_layer",
    "wer",
    "cer",
    "phone_accuracy",
    "pnmi",
    "effective_rank",
    "blank_share",
    "code_perplexity",
    "lr",
    "grad_norm",
    "loss_scale",
)


class Reporter:
    def __init__(self, start: Progress, total_updates: int | None) -> None:
        self.metrics: MetricsLog | None = None
        self._bar = tqdm(disable=True)
        self._total = total_updates
        self._first = self._previous = (time.monotonic(), start)
        self._waited = 0.0  # Since the previous line.

    @contextmanager
    def writing_to(self, path: Path, tensorboard: bool) -> Iterator[None]:
        """Outside this block, as on all ranks but the main one, nothing is written or drawn."""
        start = self._first[1]
        self._first = self._previous = (time.monotonic(), start)  # Compiling is no part of the pace.
        self.metrics = MetricsLog(path, start, tensorboard)
        self._bar = tqdm(total=self._total, initial=start.updates, unit="update", disable=None, leave=False)
        with self._bar:
            yield

    def waiting_for(self, data: Iterator[Item]) -> Iterator[Item]:
        """Pass the items on, and count the time until each arrives."""
        asked = time.monotonic()
        for item in data:
            self._waited += time.monotonic() - asked
            yield item
            asked = time.monotonic()

    def advance(self, progress: Progress) -> None:
        speed = _speed(self._first, progress)
        self._bar.set_postfix_str(f"epoch {progress.epoch}, {speed:,.0f} audio s/s", refresh=False)
        self._bar.update()

    def report(self, split: str, progress: Progress, metrics: dict[str, float]) -> None:
        parts = _headlines(metrics)
        if split == "train":
            speed = _speed(self._previous, progress)
            wait = self._waited / max(1e-9, time.monotonic() - self._previous[0])
            self._previous, self._waited = (time.monotonic(), progress), 0.0
            metrics = metrics | {
                "audio_seconds": progress.audio_seconds,
                "audio_seconds_per_second": speed,
                "data_wait": wait,
            }
            parts += [f"{progress.skipped} skipped"] * bool(progress.skipped) + [f"{speed:,.0f} audio s/s"]
            parts.append(f"data wait {wait:.0%}")
            if self._total:
                parts.append(f"{tqdm.format_interval(self._seconds_left(progress, self._total))} left")
        logger.info("epoch %d, update %d, %s: %s", progress.epoch, progress.updates, split, ", ".join(parts))
        for group, own in by_group(metrics).items():
            logger.info("  %s: %s", group, ", ".join(_headlines(own)))
        if self.metrics:
            self.metrics.write(split, progress, metrics)

    def _seconds_left(self, progress: Progress, total: int) -> float:
        began, start = self._first
        pace = (time.monotonic() - began) / max(1, progress.updates - start.updates)
        return pace * max(0, total - progress.updates)


def _headlines(metrics: dict[str, float]) -> list[str]:
    return [f"{name} {metrics[name]:.4g}" for name in _HEADLINES if name in metrics]


def _speed(since: tuple[float, Progress], progress: Progress) -> float:
    return (progress.audio_seconds - since[1].audio_seconds) / max(1e-9, time.monotonic() - since[0])
