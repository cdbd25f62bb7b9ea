"""Auditing a corpus in parallel. A journal of the results spares work that was done before."""

import hashlib
import json
import logging
import os
import shlex
import stat
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import astuple, dataclass, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from tqdm import tqdm

from earful.audio.inspection import AudioFacts
from earful.audio.members import file_of
from earful.io import atomic
from earful.io.identity import file_digest
from earful.io.json_lines import read_lines
from earful.prepare.audit import Audited, Verdict, audit, is_trained_on
from earful.prepare.copies import settle
from earful.prepare.corpus import Utterance
from earful.runtime.pool import WorkerPool

logger = logging.getLogger(__name__)

_VERSION = 3  # Of the audit's rules.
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
        state_of = lru_cache(maxsize=1)(_state)  # A shard's members come one after another.
        self.jobs = {_key(group, state_of): group for group in by_file.values()}

    def run(self, pool: WorkerPool) -> list[Finding]:
        earlier = list(self._earlier_lines())
        atomic.write(self._journal, "".join(json.dumps(line) + "\n" for line in earlier))
        results = {
            key: Audited(AudioFacts(*facts), [Verdict(*verdict) for verdict in verdicts])
            for key, facts, verdicts, _ in earlier
        }
        todo = [key for key in self.jobs if key not in results]
        if results:
            logger.info(
                f"{len(results):,} of {len(self.jobs):,} files are unchanged since they were checked."
            )
        fresh = pool.map(
            partial(_audit, self._copies), ((key, self.jobs[key]) for key in todo), per_thread=128
        )
        bar, said = (
            tqdm(fresh, "Checking", len(todo), unit="file", disable=None, leave=False),
            time.monotonic(),
        )
        with closing(fresh), atomic.naming(self._journal), self._journal.open("a", buffering=1) as journal:
            for key, result in zip(todo, bar, strict=True):
                results[key] = result
                if result.facts:  # A failure to read may pass, so it is tried again.
                    digest = self._copy_digest(key, result.facts.path)
                    journal.write(json.dumps([key, astuple(result.facts), result.verdicts, digest]) + "\n")
                if not sys.stderr.isatty() and time.monotonic() - said > _SECONDS_BETWEEN_LINES:
                    logger.info(f"Checked {len(results):,} of {len(self.jobs):,} files.")
                    said = time.monotonic()
        return [
            Finding(utterance, results[key].facts, verdict)
            for key, group in self.jobs.items()
            for utterance, verdict in zip(group, results[key].verdicts, strict=True)
        ]

    def _copy_digest(self, key: str, path: str) -> str | None:
        return None if path == self.jobs[key][0].path else file_digest(path) or "gone"

    def _earlier_lines(self) -> Iterator[list[Any]]:
        for line in read_lines(self._journal):
            with suppress(ValueError, TypeError, LookupError):
                key, facts, verdicts, digest = line
                path = AudioFacts(*facts).path
                here = path == self.jobs[key][0].path or Path(path).parent == self._copies
                if here and len(verdicts) == len(self.jobs[key]) and self._copy_digest(key, path) == digest:
                    yield line


def _audit(copies: Path, job: tuple[str, list[Utterance]]) -> Audited:
    key, utterances = job
    hidden = copies / f".{key}.flac"
    result = audit(utterances, hidden)
    if result.facts and result.facts.path == str(hidden):
        return replace(result, facts=replace(result.facts, path=str(settle(hidden))))
    return result


def audited_checksums(journal: Path) -> set[str]:
    found = set()
    for line in read_lines(journal):
        with suppress(TypeError, LookupError):
            found.add(str(AudioFacts(*line[1]).checksum))
    return found


def _key(group: list[Utterance], state_of: Callable[[str], object]) -> str:
    """A hash of all that the audit of one file depends on."""
    path = group[0].path
    files = [file_of(path)]
    if path.endswith("|"):  # It begins with `cd FOLDER`. Any of its words may be a file.
        with suppress(ValueError):
            words = shlex.split(path)
            files = [os.path.join(words[1], word) for word in words[3:]]  # noqa: PTH118
    states = list(filter(None, map(state_of, files)))
    asked = [
        (each.span, each.channel, bool(each.text), each.stated_seconds, each.in_samples, is_trained_on(each))
        for each in group
    ]
    return hashlib.sha256(ascii((_VERSION, path, states, asked)).encode()).hexdigest()[:24]


def _state(file: str) -> tuple[int, int, int] | None:
    with suppress(OSError, ValueError):
        if stat.S_ISREG((status := os.stat(file)).st_mode):  # noqa: PTH116
            return status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return None
