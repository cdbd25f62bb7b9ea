"""Decoding a file from start to end, in blocks, whatever its header claims."""

import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import accumulate, chain
from pathlib import Path
from typing import IO

import av
import numpy as np
import soundfile

from earful.audio.headers import OpenEndedWav, ogg_structure, wav_data
from earful.audio.reading import UnreadableAudio, decoding_failure

_BLOCK_VALUES = 2**17
_LONGEST_MP3 = 60  # Seconds. Seeking in an MP3 reads all that comes before.
_MP3_PADDING = 5 * 1152  # Samples: the Xing frame, and what an encoder adds at both ends.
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
    lossless: bool = False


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
        with _Sequential(source, closefd=False) as file:
            stated = file.frames * stated_bytes // actual_bytes if actual_bytes else file.frames
            if count := re.match(rb"NIST_1A.*?sample_count -i (\d+)", head, re.S):
                stated = int(count[1])
            slow = file.format == "MP3" and file.frames > _LONGEST_MP3 * file.samplerate
            foreign = file.format == "NIST"  # lhotse would need sph2pipe.
            seekable = soundfile.SoundFile.seekable(file) and not (understated or slow or foreign)
            stream = Stream(
                file.samplerate, file.channels, _blocks(file, raw), stated, seekable, file.format == "FLAC"
            )
            chained, whole = ogg_structure(path) if file.format == "OGG" else (False, True)
            # libsndfile stops after the first of joined files, and guesses a length that an MP3 lacks.
            if chained or (
                file.format == "MP3" and _mp3_exceeds(path, (stated + _MP3_PADDING) / stream.rate)
            ):
                with _with_ffmpeg(path, file.format.lower()) as longer:
                    yield replace(
                        longer, stated_frames=stated * longer.rate // stream.rate, cut_off=not whole
                    )
            else:
                yield replace(stream, cut_off=not whole, lossless=file.subtype.startswith(("PCM", "FLOAT")))


def _mp3_exceeds(path: str, seconds: float) -> bool:
    """Counting packets is cheap, but takes a trailing picture for audio. So decoding has the last word."""
    with Path(path).open("rb") as file, suppress(av.FFmpegError):  # Damage is for libsndfile to judge.
        with _open_with_ffmpeg(file, "mp3") as container:
            packets = container.demux(audio=0)
            if sum((packet.duration or 0) * float(packet.time_base or 0) for packet in packets) <= seconds:
                return False
        file.seek(0)
        with _open_with_ffmpeg(file, "mp3") as container:
            lengths = (frame.samples / frame.sample_rate for frame in _frames(container))
            return any(total > seconds for total in accumulate(lengths))
    return False


def _open_with_ffmpeg(file: IO[bytes], format: str) -> av.container.InputContainer:
    return av.open(file, "r", format=format, metadata_errors="ignore")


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
        with Path(path).open("rb") as file, _open_with_ffmpeg(file, format) as container:
            frames = _frames(container)
            if (first := next(frames, None)) is None:
                raise UnreadableAudio("it has no audio track")
            to_float = av.AudioResampler("flt", first.layout, first.sample_rate)
            channels = first.layout.nb_channels
            blocks = (
                converted.to_ndarray().reshape(-1, channels)
                for frame in chain([first], _like(first, frames), [None])
                for converted in to_float.resample(frame)
            )
            yield Stream(first.sample_rate, channels, blocks, None, seekable=False)
    except av.FFmpegError as error:
        if format == "ogg" and isinstance(error, av.error.PatchWelcomeError):
            raise UnreadableAudio(_MIXED_FORMATS) from error
        raise UnreadableAudio(f"it cannot be decoded ({error.strerror})") from error


def _frames(container: av.container.InputContainer) -> Iterator[av.AudioFrame]:
    # Tags lie between the parts of a joined MP3.
    harmless = [av.InvalidDataError] if container.format.name == "mp3" else []
    for packet in container.demux(audio=0) if container.streams.audio else ():
        with suppress(*harmless):
            for frame in packet.decode():
                assert isinstance(frame, av.AudioFrame)
                yield frame


def _like(first: av.AudioFrame, frames: Iterator[av.AudioFrame]) -> Iterator[av.AudioFrame]:
    for frame in frames:
        if (frame.sample_rate, frame.layout.nb_channels) != (first.sample_rate, first.layout.nb_channels):
            raise UnreadableAudio(_MIXED_FORMATS)
        yield frame
