"""Decoding a file from start to end, in blocks, whatever its header claims."""

import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path

import av
import numpy as np
import soundfile

from earful.audio import ffmpeg
from earful.audio.headers import OpenEndedWav, ogg_structure, wav_data
from earful.audio.reading import UnreadableAudio, decoding_failure

_BLOCK_VALUES = 2**17
_LONGEST_MP3 = 60  # Seconds. Seeking in an MP3 reads all that comes before.
_MP3_PADDING = 5 * 1152  # Samples: the Xing frame, and what an encoder adds at both ends.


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
        if path.lower().endswith(".raw"):  # soundfile would demand a rate.
            raise UnreadableAudio("it cannot be decoded (it has no header)")
        with _with_ffmpeg(path) if _needs_ffmpeg(path) else _with_libsndfile(path, head) as stream:
            yield stream
    except soundfile.LibsndfileError as error:
        raise decoding_failure(path, error) from error
    except OSError as error:
        if error.filename != path:
            raise
        raise UnreadableAudio(str(error.strerror).lower()) from error


def _needs_ffmpeg(path: str) -> bool:
    """The content decides. An MP3 that begins with other bytes is still libsndfile's, by its name."""
    with suppress(soundfile.LibsndfileError), soundfile.SoundFile(os.open(path, os.O_RDONLY)):
        return False
    return ffmpeg.format_of(path) not in (None, "mp3")


@contextmanager
def _with_libsndfile(path: str, head: bytes) -> Iterator[Stream]:
    size_field, stated_bytes, actual_bytes = wav_data(path) if head.startswith(b"RIFF") else (0, 0, 0)
    with OpenEndedWav(path) as raw:
        raw.size_field = size_field
        understated = actual_bytes > stated_bytes
        # With a descriptor we can see how far the decoder came. Only a name identifies every MP3.
        source: object = raw.fileno() if head.startswith(b"fLaC") else os.fsencode(path)
        if understated:
            source = raw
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
            longest = (stated + _MP3_PADDING) / stream.rate
            if chained or (file.format == "MP3" and _mp3_exceeds(path, longest)):
                with _with_ffmpeg(path, file.format.lower()) as longer:
                    stated = stated * longer.rate // stream.rate
                    yield replace(longer, stated_frames=stated, cut_off=not whole)
            else:
                yield replace(stream, cut_off=not whole, lossless=file.subtype.startswith(("PCM", "FLOAT")))


def _mp3_exceeds(path: str, seconds: float) -> bool:
    """Counting packets is cheap, but takes a trailing picture for audio. So decoding decides."""
    with suppress(av.FFmpegError):  # Damage is for libsndfile to judge.
        with ffmpeg.opening(path, "mp3") as container:
            packets = container.demux(audio=0)
            if sum((packet.duration or 0) * float(packet.time_base or 0) for packet in packets) <= seconds:
                return False
        with ffmpeg.opening(path, "mp3") as container:
            lengths = (frame.samples / frame.sample_rate for frame in ffmpeg.frames_of(container))
            return any(total > seconds for total in accumulate(lengths))
    return False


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
def _with_ffmpeg(path: str, format: str | None = None) -> Iterator[Stream]:
    try:
        with ffmpeg.opening(path, format) as container:
            yield Stream(*ffmpeg.read_track(container), stated_frames=None, seekable=False)
    except av.FFmpegError as error:
        if format == "ogg" and isinstance(error, av.error.PatchWelcomeError):
            raise UnreadableAudio(ffmpeg.MIXED_FORMATS) from error
        raise UnreadableAudio(f"it cannot be decoded ({error.strerror})") from error
