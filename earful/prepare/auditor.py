"""Auditing a corpus in parallel. A journal of the results spares work that was done before."""

import hashlib
import json
import logging
import os
import shlex
import stat
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import astuple, dataclass
from pathlib import Path

from tqdm import tqdm

from earful import atomic
from earful.audio.inspection import AudioFacts
from earful.prepare.audit import Audited, Verdict, audit
from earful.prepare.corpus import Utterance
from earful.runtime.prefetch import prefetch

logger = logging.getLogger(__name__)

_VERSION = 2  # Of the audit's rules.
_SECONDS_BETWEEN_LINES = 60


@dataclass(frozen=True)
class Finding:
    utterance: Utterance
    facts: AudioFacts | None
    verdict: Verdict


class Auditor:
    def __init__(self, utterances: list[Utterance], journal: Path, copies: Path) -> None:
        self._journal, self._copies = journal, copies
        by_file: dict[tuple[str, int], list[Utterance]] = {}
        for utterance in utterances:
            by_file.setdefault((utterance.path, utterance.channel), []).append(utterance)
        self.jobs = {_key(group): group for group in by_file.values()}

    def run(self, workers: int) -> list[Finding]:
        results = dict(self._earlier_results())
        atomic.write_text(self._journal, "".join(_line(*entry) for entry in results.items()))
        todo = [key for key in self.jobs if key not in results]
        if results:
            logger.info(
                f"{len(results):,} of {len(self.jobs):,} files are unchanged since they were checked."
            )
        fresh = prefetch(lambda key: audit(self.jobs[key], self._copies / f"{key}.flac"), todo, workers, 256)
        bar, said = (
            tqdm(fresh, "Checking", len(todo), unit="file", disable=None, leave=False),
            time.monotonic(),
        )
        with self._journal.open("a", buffering=1) as journal:
            for key, result in zip(todo, bar, strict=True):
                results[key] = result
                if result.facts:  # A failure to read may pass, so it is tried again.
                    journal.write(_line(key, result))
                if not sys.stderr.isatty() and time.monotonic() - said > _SECONDS_BETWEEN_LINES:
                    logger.info(f"Checked {len(results):,} of {len(self.jobs):,} files.")
                    said = time.monotonic()
        return [
            Finding(utterance, results[key].facts, verdict)
            for key, group in self.jobs.items()
            for utterance, verdict in zip(group, results[key].verdicts, strict=True)
        ]

    def _earlier_results(self) -> Iterator[tuple[str, Audited]]:
        with suppress(FileNotFoundError), self._journal.open("rb") as lines:
            for line in lines:
                with suppress(ValueError, TypeError):  # A killed run leaves half a line.
                    key, facts, verdicts = json.loads(line)
                    expected = (
                        (self.jobs[key][0].path, str(self._copies / f"{key}.flac"))
                        if key in self.jobs
                        else ()
                    )
                    if facts[0] in expected and Path(facts[0]).exists():
                        yield key, Audited(AudioFacts(*facts), [Verdict(*verdict) for verdict in verdicts])


def _line(key: str, result: Audited) -> str:
    return json.dumps([key, result.facts and astuple(result.facts), result.verdicts]) + "\n"


def _key(group: list[Utterance]) -> str:
    """A hash of all that the audit of one file depends on."""
    path = group[0].path
    files = [path]
    if path.endswith("|"):  # It begins with `cd FOLDER`. Any of its words may be a file.
        with suppress(ValueError):
            words = shlex.split(path)
            files = [os.path.join(words[1], word) for word in words[3:]]  # noqa: PTH118
    states = []
    for file in files:
        with suppress(OSError, ValueError):
            if stat.S_ISREG((status := os.stat(file)).st_mode):  # noqa: PTH116
                states.append((status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    asked = [(u.span, u.channel, bool(u.text), u.stated_seconds) for u in group]
    return hashlib.sha256(ascii((_VERSION, path, states, asked)).encode()).hexdigest()[:24]
