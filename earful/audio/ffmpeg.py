"""What libsndfile cannot read, through FFmpeg: the default track, on the timeline that a player shows."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path

import av
import numpy as np
from av.container import InputContainer

from earful.audio.reading import UnreadableAudio

MIXED_FORMATS = "it joins parts with different rates or channels"
_JITTER = 0.05  # Seconds. Timestamps are rounded, and a recorder's clock is uneven.
_MOST_MISSING_HOURS = 6
_BLOCK = 2**14


@contextmanager
def opening(path: str, format: str | None = None) -> Iterator[InputContainer]:
    """FFmpeg sees no name, from which it would guess a headerless format. Nor may it follow a playlist."""
    options = {"protocol_whitelist": "none"}
    with (
        Path(path).open("rb") as named,
        open(named.fileno(), "rb", closefd=False) as file,
        av.open(file, "r", format, container_options=options, metadata_errors="ignore") as container,
    ):
        yield container


def format_of(path: str) -> str | None:
    with suppress(av.FFmpegError), opening(path) as container:
        return container.format.name
    return None


def frames_of(container: InputContainer) -> Iterator[av.AudioFrame]:
    tracks = container.streams.audio
    if not tracks:
        return
    track = next((each for each in tracks if each.disposition & av.stream.Disposition.default), tracks[0])
    # Tags lie between the parts of a joined MP3, and a broadcast's recording may begin within a frame.
    harmless = [av.InvalidDataError] if container.format.name in ("mp3", "mpegts", "mpeg") else []
    for packet in container.demux(track):
        with suppress(*harmless):
            yield from packet.decode()


def read_track(container: InputContainer) -> tuple[int, int, Iterator[np.ndarray]]:
    """Its rate, its channels, and its blocks of (samples, channels)."""
    frames = frames_of(container)
    first = next(frames, None)
    if first is None:
        raise UnreadableAudio("it has no audio track")
    begins = max(0, container.start_time or 0) / av.time_base  # When the earliest track does.
    return first.sample_rate, first.layout.nb_channels, _blocks(first, frames, begins)


def _blocks(first: av.AudioFrame, others: Iterator[av.AudioFrame], begins: float) -> Iterator[np.ndarray]:
    """Silence fills the time for which the container has no audio."""
    rate, channels = first.sample_rate, first.layout.nb_channels
    to_float = av.AudioResampler("flt", first.layout, rate)  # At the same rate, it holds nothing back.
    expected = begins
    missing = 0.0
    for frame in chain([first], others):
        if (frame.sample_rate, frame.layout.nb_channels) != (rate, channels):
            raise UnreadableAudio(MIXED_FORMATS)
        gap = 0 if frame.time is None else frame.time - expected
        if gap > _JITTER:
            missing += gap
            if missing > 3600 * _MOST_MISSING_HOURS:
                raise UnreadableAudio(f"its timestamps skip more than {_MOST_MISSING_HOURS} hours")
            samples = round(gap * rate)
            for done in range(0, samples, _BLOCK):
                yield np.zeros((min(_BLOCK, samples - done), channels), np.float32)
        if abs(gap) > _JITTER:  # Where files were joined, the clock may also go back.
            expected += gap
        expected += frame.samples / rate
        for converted in to_float.resample(frame):
            yield converted.to_ndarray().reshape(-1, channels)
