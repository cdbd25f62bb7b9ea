"""Decoding a file from start to end, in blocks, whatever its header claims."""

import io
import os
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import soundfile

from earful.data.audio import UnreadableAudio, decoding_failure
from earful.errors import UserError, optional_package

_BLOCK_VALUES = 2**17
_LONGEST_MP3 = 60  # Seconds. Seeking in an MP3 reads all that comes before.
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


class _Sequential(soundfile.SoundFile):
    """soundfile otherwise seeks after each read, which is slow in an MP3 and fails in a cut-off FLAC."""

    def seekable(self) -> bool:
        return False


class _OpenEndedWav(io.FileIO):
    """A WAV file whose data is read to the end of the file."""

    size_field = 0

    def readinto(self, buffer: Any) -> int:
        start, count = self.tell(), super().readinto(buffer) or 0
        for place in range(max(start, self.size_field), min(start + count, self.size_field + 4)):
            memoryview(buffer)[place - start] = 0xFF
        return count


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
    size_field, stated_bytes, actual_bytes = _wav_data(path) if head.startswith(b"RIFF") else (0, 0, 0)
    with _OpenEndedWav(path) as raw:
        raw.size_field, understated = size_field, actual_bytes > stated_bytes
        # With a descriptor we can see how far the decoder came. Only a name identifies every MP3.
        source = raw if understated else raw.fileno() if head.startswith(b"fLaC") else os.fsencode(path)
        with _Sequential(source, closefd=False) as file:
            stated = file.frames * stated_bytes // actual_bytes if actual_bytes else file.frames
            if count := re.match(rb"NIST_1A.*?sample_count -i (\d+)", head, re.S):
                stated = int(count[1])
            slow = file.format == "MP3" and file.frames > _LONGEST_MP3 * file.samplerate
            foreign = file.format == "NIST"  # lhotse would need sph2pipe.
            seekable = soundfile.SoundFile.seekable(file) and not (understated or slow or foreign)
            yield Stream(
                file.samplerate, file.channels, _blocks(file, raw), stated, seekable, file.format == "FLAC"
            )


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


def _wav_data(path: str) -> tuple[int, int, int]:
    """Where the size of the data is stated, that size, and the true one."""
    with Path(path).open("rb") as file:
        end, place = file.seek(0, os.SEEK_END), 12
        while place + 8 <= end:
            file.seek(place)
            name, size = struct.unpack("<4sI", file.read(8))
            after = place + 8 + size + size % 2
            if name == b"data":
                file.seek(min(after, end))
                following = file.read(8)
                honest = after <= end + 1 and (len(following) < 8 or _is_trailer(following, end - after))
                return place + 4, size, size if honest else end - place - 8
            place = after
    return 0, 0, 0


def _is_trailer(start: bytes, room: int) -> bool:
    """Whether these 8 bytes begin a chunk or a tag, as opposed to more samples."""
    is_chunk = re.match(rb"[ -~]{4}", start) and int.from_bytes(start[4:], "little") <= room
    return bool(is_chunk) or start.startswith((b"TAG", b"ID3")) or room < 1024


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
