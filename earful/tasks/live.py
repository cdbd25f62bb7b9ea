"""`earful transcribe --stream 1`: raw audio from standard input, and its words as they come."""

import signal
import sys
from collections.abc import Iterator

import numpy as np

from earful.decoding.stream import WordStream
from earful.decoding.words import Word
from earful.errors import UserError
from earful.runtime.signals import StopRequest, handling

_RAW = "--stream 1 reads raw audio: 16 kHz, one channel, 16-bit little-endian."
_EXAMPLE = "ffmpeg -i FILE -f s16le -ac 1 -ar 16000 - | earful transcribe MODEL --stream 1 -"
_HEADERS = (b"RIFF", b"RF64", b"fLaC", b"OggS", b"FORM", b"NIST", b".snd", b"ID3", b"\x1aE\xdf\xa3")
_HEADER_BYTES = 8  # MP4 has its mark in the second half.
_MOST_BYTES = 2**20


def live_words(stream: WordStream) -> Iterator[list[Word]]:
    """Ctrl-C ends the stream as the end of the input does, so that its last words are not lost."""
    if sys.stdin.isatty():
        raise UserError(f"{_RAW} Pipe it in, as in: {_EXAMPLE}")
    pending = sys.stdin.buffer.read(_HEADER_BYTES)
    if pending.startswith(_HEADERS) or pending.endswith(b"ftyp"):
        raise UserError(
            f"Standard input begins with a file's header, and {_RAW} Convert it, as in: {_EXAMPLE}"
        )
    if not pending:
        raise UserError("Standard input is empty. Check the command that should send the audio.")
    stop = StopRequest()
    with handling([signal.SIGINT], stop.receive):  # Ctrl-C ends the sender too, and with it the read.
        while pending:
            odd = len(pending) % 2  # A read may end within a sample.
            yield stream.feed(np.frombuffer(pending, "<i2", len(pending) // 2))
            more = b"" if stop else sys.stdin.buffer.read1(_MOST_BYTES)  # type: ignore[union-attr]
            pending = more and pending[len(pending) - odd :] + more
    yield stream.finish()
