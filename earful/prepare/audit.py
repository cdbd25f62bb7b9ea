"""Decoding each file once, in parallel, so that a bad one is found now and not days into training."""

import hashlib
import json
import logging
import math
import os
import shlex
import shutil
import stat
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import astuple, dataclass, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from earful.audio.inspection import AudioFacts, Loudness, inspect_audio
from earful.audio.members import file_of, member_at, reading
from earful.audio.reading import UnreadableAudio, decoding_failure
from earful.batch import SAMPLE_RATE
from earful.data.splits import SHORTEST_CLIP
from earful.io import atomic
from earful.io.identity import file_digest
from earful.io.json_lines import read_lines
from earful.prepare.copies import name_by_content
from earful.prepare.corpus import Utterance
from earful.runtime.pool import WorkerPool

logger = logging.getLogger(__name__)

_SLACK = 0.5  # Seconds of audio that may be missing before a transcript is taken not to fit.
_LONGEST_TRANSCRIBED = 300.0  # Seconds. No micro-batch holds more, but decoding takes any length.

LONGEST_UNCUT = 40.0  # Seconds. LibriSpeech's utterances reach 35.
SILENCE = 1e-8  # The variance of a few steps of 16-bit audio.
_SHORTEST, _USUAL, _LONGEST = 110, 250, 750  # Training keeps cuts of 2 s, and crops beyond 15.6 s.
_PAUSE = 11
_FAR_BELOW_SPEECH = 1e-5  # 50 dB, so that a distant speaker is kept.

_VERSION = 3  # Of the audit's rules.
_SECONDS_BETWEEN_LINES = 60


class Verdict(NamedTuple):
    pieces: Sequence[Sequence[int]] = ()  # The start and the end of each, at 16 kHz.
    repairs: Sequence[str] = ()
    keeps_text: bool = True
    rejection: str | None = None


@dataclass(frozen=True)
class Audited:
    facts: AudioFacts | None
    verdicts: list[Verdict]


def audit_file(utterances: Sequence[Utterance], copy: Path) -> Audited:
    """The utterances share a file and a channel. `copy` is where a repaired file would go."""
    path, channel = utterances[0].path, utterances[0].channel
    try:
        if path.endswith("|"):
            facts, loudness = _inspect_output(path.removesuffix("|"), copy, channel)
        elif member_at(path):
            facts, loudness = _inspect_member(path, copy, channel)
        else:
            facts, loudness = inspect_audio(path, copy, channel)
    except UnreadableAudio as error:
        return Audited(None, [Verdict(rejection=str(error))] * len(utterances))
    return Audited(facts, [_judge(utterance, facts, loudness) for utterance in utterances])


def _inspect_member(address: str, copy: Path, channel: int) -> tuple[AudioFacts, Loudness]:
    """Through a file, for the same checks. That has no suffix, as the member has none when it is read."""
    with atomic.naming(tempfile.gettempdir()), tempfile.NamedTemporaryFile(prefix="earful-") as file:
        file.writelines(_blocks_of(address))
        file.flush()
        facts, loudness = inspect_audio(file.name, copy, channel)
    return replace(facts, path=address) if facts.path == file.name else facts, loudness


def _blocks_of(address: str) -> Iterator[bytes]:
    try:
        with reading(address) as member:
            yield from iter(lambda: member.read(2**20), b"")
    except (OSError, ValueError) as error:
        raise decoding_failure(address, error) from error


def _inspect_output(command: str, copy: Path, channel: int) -> tuple[AudioFacts, Loudness]:
    copy.parent.mkdir(parents=True, exist_ok=True)
    output = copy.with_name(f".{copy.name}.output")
    try:
        _run(command, output)
        facts, loudness = inspect_audio(str(output), copy, channel, must_copy=True)
    finally:
        output.unlink(missing_ok=True)
    return replace(facts, repairs=(), lost_end=False), loudness  # A header in a pipe cannot know the length.


def _run(command: str, output: Path) -> None:
    """Through a pipe, so that a full disk is not taken for the command's failure."""
    shell, pipe = ["bash", "-o", "pipefail", "-c", command], subprocess.PIPE
    with atomic.naming(output.parent), output.open("wb") as file, tempfile.TemporaryFile() as errors:
        with subprocess.Popen(shell, stdin=subprocess.DEVNULL, stdout=pipe, stderr=errors) as process:
            assert process.stdout
            shutil.copyfileobj(process.stdout, file)
        if process.returncode:
            errors.seek(0)
            said = " ".join(errors.read().decode(errors="replace").split())[-200:]
            raise UnreadableAudio(f"its command failed ({said or process.returncode})")


def is_trained_on(utterance: Utterance) -> bool:
    return utterance.split.startswith("train")


def _judge(utterance: Utterance, facts: AudioFacts, loudness: Loudness) -> Verdict:
    seconds, repairs, keeps_text = facts.frames / facts.rate, list(facts.repairs), True
    begins, ends = utterance.span or (0.0, math.inf)
    if utterance.in_samples:
        begins, ends = begins / facts.rate, ends / facts.rate
    if utterance.span:
        times = f"({begins:g} to {ends:g} s, of {seconds:g} s)"
        if begins >= seconds:
            return Verdict(rejection=f"its segment starts past the end of its recording {times}")
        if ends <= begins:
            return Verdict(rejection=f"its segment ends before it starts {times}")
        if seconds + _SLACK < ends < math.inf:
            return Verdict(rejection=f"its segment ends far past the end of its recording {times}")
        if seconds + 1 / SAMPLE_RATE < ends < math.inf:
            repairs.append("its segment ends just past its recording, and is clamped")
    if utterance.stated_seconds is not None and abs(utterance.stated_seconds - seconds) > _SLACK:
        repairs.append("its list misstates its length, and the whole file is used")
    start, end = round(begins * SAMPLE_RATE), min(facts.samples, round(min(ends, seconds) * SAMPLE_RATE))
    if end - start < SHORTEST_CLIP:
        return Verdict(
            rejection=f"it is too short (under {SHORTEST_CLIP / SAMPLE_RATE} s)"
            if facts.frames
            else "it is empty"
        )
    first = math.ceil(start / loudness.window)
    variance = loudness.variance[first : int(end / loudness.window)]
    if variance.max(initial=0) <= SILENCE:
        return Verdict(rejection="it is all silence")

    length = (end - start) / SAMPLE_RATE
    if utterance.text and ends == math.inf and facts.lost_end:
        keeps_text = False
        repairs.append("its end is missing, so its transcript is left out")
    elif utterance.text and length > _LONGEST_TRANSCRIBED and is_trained_on(utterance):
        keeps_text = False
        repairs.append(f"it is longer than {_LONGEST_TRANSCRIBED:g} s, so its transcript is left out")
    if length <= LONGEST_UNCUT or (utterance.text and keeps_text):
        return Verdict([(start, end)], repairs, keeps_text)
    places = {0: start, len(variance): end}
    pieces = [
        [places.get(window, round((first + window) * loudness.window)) for window in piece]
        for piece in cut_at_pauses(variance)
    ]
    return Verdict(pieces, [*repairs, "it is long, and is cut at pauses"], keeps_text)


def cut_at_pauses(variance: np.ndarray) -> list[tuple[int, int]]:
    """The pieces cover everything but the middle of long silences."""
    audible = variance[variance > SILENCE]
    loud = variance > max(SILENCE, _FAR_BELOW_SPEECH * np.quantile(audible, 0.9))
    # Silence around a short sound makes its piece long enough to be trained on.
    kept = np.convolve(loud, np.ones(_SHORTEST + 1), "same") > 0
    kept[:_SHORTEST] |= kept[0]
    kept[-_SHORTEST:] |= kept[-1]
    smoothed = np.convolve(variance, np.hanning(_PAUSE + 2), "same")
    pieces = []
    for start, end in np.flatnonzero(np.diff(kept, prepend=False, append=False)).reshape(-1, 2).tolist():
        while end - start > _LONGEST:
            latest = min(start + _LONGEST, end - _SHORTEST)
            cut = latest - int(smoothed[latest : start + _USUAL : -1].argmin())
            pieces.append((start, cut))
            start = cut
        pieces.append((start, end))
    return pieces


@dataclass(frozen=True)
class AuditResult:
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

    def run(self, pool: WorkerPool) -> list[AuditResult]:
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
            AuditResult(utterance, results[key].facts, verdict)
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
    result = audit_file(utterances, hidden)
    if result.facts and result.facts.path == str(hidden):
        return replace(result, facts=replace(result.facts, path=str(name_by_content(hidden))))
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
