"""Decoding a file from start to end, in blocks, whatever its header claims."""

import io
import mmap
import os
import re
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, pairwise
from pathlib import Path
from typing import IO

import numpy as np
import soundfile

from earful.data.audio import UnreadableAudio, decoding_failure
from earful.data.containers import (
    OpenEndedWav,
    mp3_format,
    mp3_frames,
    ogg_links,
    wav_data,
    write_counted_mp3,
)
from earful.errors import UserError, optional_package

_BLOCK_VALUES = 2**17
_LONGEST_MP3 = 60  # Seconds. Seeking in an MP3 reads all that comes before.
_MP3_PADDING = 5 * 1152  # The Xing frame, and what an encoder adds at both ends.
_MIXED_FORMATS = "it joins parts with different rates or channels"
# What libsndfile lacks, by its first bytes. FFmpeg never guesses: it would follow a playlist anywhere.
_FFMPEG_FORMATS = {rb".{4}ftyp": "mov", rb"\x1aE\xdf\xa3": "matroska", rb"NIST_1A.*shorten": "nistsphere"}


@dataclass(frozen=True)
class Stream:
    rate: int
    channels: int
    blocks: Iterator[np.ndarray]  # (samples, channels) in float32
    stated_frames: int | None  # By the header.
    seekable: bool  # Whether we and lhotse can read any stretch of it quickly.
    trusts_header: bool = False  # Reading near its end fails if the header overstates the length.
    cut_off: bool = False  # By an unknown amount.


class _Sequential(soundfile.SoundFile):
    """soundfile otherwise seeks after each read, which is slow in an MP3 and fails in a cut-off FLAC."""

    def seekable(self) -> bool:
        return False


@contextmanager
def decoding(path: str) -> Iterator[Stream]:
    try:
        if not Path(path).is_file() and Path(path).exists():
            raise UnreadableAudio("it is not a regular file")
        with Path(path).open("rb") as file:
            head = file.read(1024)
        if not head:
            raise UnreadableAudio("it is empty")
        format = next((name for magic, name in _FFMPEG_FORMATS.items() if re.match(magic, head, re.S)), None)
        with _with_ffmpeg(path, format) if format else _with_libsndfile(path, head) as stream:
            yield stream
    except soundfile.LibsndfileError as error:
        raise decoding_failure(path, error) from error
    except OSError as error:
        if error.filename != path:
            raise
        raise UnreadableAudio(str(error.strerror).lower()) from error


@contextmanager
def _with_libsndfile(path: str, head: bytes) -> Iterator[Stream]:
    size_field, stated_bytes, actual_bytes = wav_data(path) if head.startswith(b"RIFF") else (0, 0, 0)
    with OpenEndedWav(path) as raw:
        raw.size_field, understated = size_field, actual_bytes > stated_bytes
        # With a descriptor we can see how far the decoder came. Only a name identifies every MP3.
        source = raw if understated else raw.fileno() if head.startswith(b"fLaC") else os.fsencode(path)
        with _Sequential(source, closefd=False) as file, _mapped(raw) as content:
            stated = file.frames * stated_bytes // actual_bytes if actual_bytes else file.frames
            if count := re.match(rb"NIST_1A.*?sample_count -i (\d+)", head, re.S):
                stated = int(count[1])
            slow = file.format == "MP3" and file.frames > _LONGEST_MP3 * file.samplerate
            foreign = file.format == "NIST"  # lhotse would need sph2pipe.
            seekable = soundfile.SoundFile.seekable(file) and not (understated or slow or foreign)
            stream = Stream(
                file.samplerate, file.channels, _blocks(file, raw), stated, seekable, file.format == "FLAC"
            )
            if file.format == "MP3":
                stream = _whole_mp3(stream, content)
            elif file.format == "OGG":
                stream = _whole_ogg(stream, content)
            yield stream


def _mapped(file: io.FileIO) -> mmap.mmap:
    return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def _whole_mp3(stream: Stream, content: mmap.mmap) -> Stream:
    """The length is only estimated without a Xing frame, and is that of the first part in joined files."""
    formats = Counter(mp3_format(content[start : start + 4]) for start, _ in mp3_frames(content))
    if (
        sum(samples * count for (samples, _, _), count in formats.items())
        <= (stream.stated_frames or 0) + _MP3_PADDING
    ):
        return stream
    if len(formats) > 1:
        raise UnreadableAudio(_MIXED_FORMATS)
    return replace(
        stream,
        seekable=False,
        blocks=_rewritten(stream, partial(write_counted_mp3, content, formats.total())),
    )


def _whole_ogg(stream: Stream, content: mmap.mmap) -> Stream:
    starts, whole = ogg_links(content)
    stream = replace(stream, cut_off=not whole)
    if len(starts) < 2:
        return stream
    links = (
        _rewritten(stream, lambda file, start=start, end=end: file.write(content[start:end]))  # type: ignore[misc]
        for start, end in pairwise([*starts, len(content)])
    )
    return replace(stream, seekable=False, blocks=chain.from_iterable(links))


def _rewritten(like: Stream, write: Callable[[IO[bytes]], object]) -> Iterator[np.ndarray]:
    with tempfile.NamedTemporaryFile() as scratch:
        write(scratch)
        scratch.flush()
        with _Sequential(scratch.name) as file, io.FileIO(scratch.name) as raw:
            if (file.samplerate, file.channels) != (like.rate, like.channels):
                raise UnreadableAudio(_MIXED_FORMATS)
            yield from _blocks(file, raw)


def _blocks(file: soundfile.SoundFile, raw: io.FileIO) -> Iterator[np.ndarray]:
    while True:
        block = np.full((_BLOCK_VALUES // file.channels, file.channels), np.nan, np.float32)
        try:
            block = file.read(out=block)
        except soundfile.LibsndfileError:
            if raw.tell() < os.fstat(raw.fileno()).st_size:
                raise
            yield block[~np.isnan(block[:, 0])]  # The file was cut off, and this much came before.
            return
        if not len(block):
            return
        yield block


@contextmanager
def _with_ffmpeg(path: str, format: str) -> Iterator[Stream]:
    try:
        av = optional_package("av", "m4a", "its format")
    except UserError as error:
        raise UnreadableAudio(str(error)) from error
    try:
        with Path(path).open("rb") as file, av.open(file, format=format) as container:
            frames = container.decode(audio=0) if container.streams.audio else iter(())
            if (first := next(frames, None)) is None:
                raise UnreadableAudio("it has no audio track")
            to_float = av.AudioResampler("flt", first.layout, first.sample_rate)
            channels = first.layout.nb_channels
            blocks = (
                converted.to_ndarray().reshape(-1, channels)
                for frame in chain([first], frames, [None])
                for converted in to_float.resample(frame)
            )
            yield Stream(first.sample_rate, channels, blocks, None, seekable=False)
    except av.FFmpegError as error:
        raise UnreadableAudio(f"it cannot be decoded ({error.strerror})") from error
