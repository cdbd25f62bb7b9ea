"""Decoding a file once, so that a bad one is found now and not days into training."""

import math
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from earful.audio.inspection import AudioFacts, Loudness, inspect_audio
from earful.audio.members import member_at, reading
from earful.audio.reading import UnreadableAudio, decoding_failure
from earful.batch import SAMPLE_RATE
from earful.data.splits import SHORTEST_CLIP
from earful.io import atomic
from earful.prepare.corpus import Utterance
from earful.prepare.pieces import LONGEST_UNCUT, SILENCE, cut_at_pauses

_SLACK = 0.5  # Seconds of audio that may be missing before a transcript is taken not to fit.
_LONGEST_TRANSCRIBED = 300.0  # Seconds. No micro-batch holds more, but decoding takes any length.


class Verdict(NamedTuple):
    pieces: Sequence[Sequence[int]] = ()  # The start and the end of each, at 16 kHz.
    repairs: Sequence[str] = ()
    keeps_text: bool = True
    rejection: str | None = None


@dataclass(frozen=True)
class Audited:
    facts: AudioFacts | None
    verdicts: list[Verdict]


def audit(utterances: Sequence[Utterance], copy: Path) -> Audited:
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
