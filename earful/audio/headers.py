"""What no decoder reports: that a WAV file holds more than its header says, or an Ogg file less than it did.

A recorder that is killed leaves the size at 0, or at its last update. libsndfile and FFmpeg stop there. And
both read an Ogg file that was cut off as if it were whole, although its transcript no longer fits.
"""

import io
import os
import re
import struct
from pathlib import Path
from typing import Any

_OGG_HEADER, _OGG_BEGINS, _OGG_ENDS = 27, 2, 4


class OpenEndedWav(io.FileIO):
    """A WAV file whose data is read to the end of the file."""

    size_field = 0

    def readinto(self, buffer: Any) -> int:
        start = self.tell()
        count = super().readinto(buffer) or 0
        for place in range(max(start, self.size_field), min(start + count, self.size_field + 4)):
            memoryview(buffer)[place - start] = 0xFF
        return count


def wav_data(path: str) -> tuple[int, int, int]:
    """Where the size of the data is stated, that size, and the true one."""
    with Path(path).open("rb") as file:
        end = file.seek(0, os.SEEK_END)
        place = 12  # After the RIFF header.
        while place + 8 <= end:
            file.seek(place)
            name, size = struct.unpack("<4sI", file.read(8))
            after = place + 8 + size + size % 2
            if name == b"data":
                file.seek(min(after, end))
                following = file.read(8)
                is_right = after <= end + 1 and (len(following) < 8 or _is_trailer(following, end - after))
                return place + 4, size, size if is_right else end - place - 8
            place = after
    return 0, 0, 0


def _is_trailer(start: bytes, room: int) -> bool:
    """Whether these 8 bytes begin a chunk or a tag, as opposed to more samples."""
    is_chunk = re.match(rb"[ -~]{4}", start) and int.from_bytes(start[4:], "little") <= room
    return bool(is_chunk) or start.startswith((b"TAG", b"ID3")) or room < 1024


def ogg_structure(path: str) -> tuple[bool, bool]:
    """Whether several streams were chained into the file, and whether the last is whole."""
    with Path(path).open("rb") as file:
        end = file.seek(0, os.SEEK_END)
        place = 0
        flags = _OGG_BEGINS
        chained = False
        while True:
            file.seek(place)
            page = file.read(_OGG_HEADER + 255)
            if len(page) <= _OGG_HEADER or not page.startswith(b"OggS"):
                break
            chained |= bool(page[5] & ~flags & _OGG_BEGINS)
            segments = page[_OGG_HEADER:][: page[_OGG_HEADER - 1]]
            flags = page[5]
            place += _OGG_HEADER + page[_OGG_HEADER - 1] + sum(segments)
    return chained, bool(flags & _OGG_ENDS) and place <= end
