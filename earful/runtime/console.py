"""Where log messages go: notes to stdout, warnings to stderr, and both to a run's log file."""

import logging
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TypeVar

from tqdm import tqdm

_logger = logging.getLogger("earful")
_SECONDS_BETWEEN_LINES = 60

Item = TypeVar("Item")


class _Console(logging.Handler):
    """Writes above any progress bar, and remembers the messages that precede the log file."""

    def __init__(self, level: int) -> None:
        super().__init__(level)
        self.backlog: list[logging.LogRecord] | None = []

    def emit(self, record: logging.LogRecord) -> None:
        if self.backlog is not None:
            self.backlog.append(record)
        is_warning = record.levelno >= logging.WARNING
        stream = sys.stderr if is_warning else sys.stdout
        try:
            if record.levelno < logging.ERROR:  # The command line prints errors itself, once per job.
                text = f"Warning: {record.getMessage()}" if is_warning else record.getMessage()
                encoding = stream.encoding or "utf-8"
                tqdm.write(text.encode(encoding, "backslashreplace").decode(encoding), stream)
                stream.flush()
        except OSError:  # A closed terminal or pipe must not cost the checkpoint that is about to be saved.
            self.handleError(record)


def log_to_console(silent: bool = False) -> None:
    logging.raiseExceptions = False
    _logger.setLevel(logging.DEBUG)  # Debug messages go to the file alone.
    for handler in _logger.handlers:
        handler.close()
    _logger.handlers = [logging.NullHandler() if silent else _Console(logging.INFO)]


def log_to_file(path: Path) -> None:
    path.parent.mkdir(exist_ok=True)
    file = logging.FileHandler(path, encoding="utf-8", errors="backslashreplace")
    file.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    for handler in _logger.handlers:
        if isinstance(handler, _Console):
            for record in handler.backlog or []:
                file.handle(record)
            handler.backlog = None
    _logger.addHandler(file)


def with_progress(items: Iterable[Item], verb: str, total: int, unit: str) -> Iterator[Item]:
    """A terminal gets a bar, and a log gets a line now and then."""
    last_logged = time.monotonic()
    for done, item in enumerate(tqdm(items, verb, total, disable=None, leave=False), 1):
        yield item
        if not sys.stderr.isatty() and time.monotonic() - last_logged > _SECONDS_BETWEEN_LINES:
            _logger.info(f"{done:,} of {total:,} {unit} are done.")
            last_logged = time.monotonic()
