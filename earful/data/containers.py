"""How much audio a WAV, MP3 or Ogg file really holds. libsndfile believes the header, and stops there."""

import io
import mmap
import os
import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

# Layer III, by the MPEG version in a frame's header: (samples per frame, rates, kbit/s).
_LOW_BITRATES = (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160)
_MPEG = {
    3: (1152, (44_100, 48_000, 32_000), (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320)),
    2: (576, (22_050, 24_000, 16_000), _LOW_BITRATES),
    0: (576, (11_025, 12_000, 8000), _LOW_BITRATES),
}
_OGG_BEGINS, _OGG_ENDS = 2, 4


class OpenEndedWav(io.FileIO):
    """A WAV file whose data is read to the end of the file."""

    size_field = 0

    def readinto(self, buffer: Any) -> int:
        start, count = self.tell(), super().readinto(buffer) or 0
        for place in range(max(start, self.size_field), min(start + count, self.size_field + 4)):
            memoryview(buffer)[place - start] = 0xFF
        return count


def wav_data(path: str) -> tuple[int, int, int]:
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


def mp3_frames(content: mmap.mmap) -> Iterator[tuple[int, int]]:
    """The start and the size of each frame. Tags and junk between frames are passed over."""
    place, in_step = 0, False
    while 0 <= place < len(content):
        head = content[place : place + 10]
        size = _mp3_frame_size(head)
        if size and (in_step or _mp3_frame_size(content[place + size : place + size + 4])):
            yield place, size
            place, in_step = place + size, True
        elif head.startswith(b"ID3"):
            place, in_step = place + 10 + sum(byte << 7 * n for n, byte in enumerate(head[:5:-1])), False
        else:
            place, in_step = content.find(b"\xff", place + 1), False


def mp3_format(header: bytes) -> tuple[int, int, bool]:
    """Samples per frame, the rate, and whether it is mono."""
    samples, rates, _ = _MPEG[header[1] >> 3 & 3]
    return samples, rates[header[2] >> 2 & 3], header[3] >> 6 == 3


def write_counted_mp3(content: mmap.mmap, count: int, file: IO[bytes]) -> None:
    """The frames, after a Xing frame that states their number."""
    for number, (start, size) in enumerate(mp3_frames(content)):
        if not number:
            # The highest bit rate, without a checksum or padding.
            header = bytes(
                [0xFF, content[start + 1] | 1, content[start + 2] & 0x0C | 0xE0, content[start + 3]]
            )
            samples, _, mono = mp3_format(header)
            side_info = (17 if mono else 32) if samples == 1152 else (9 if mono else 17)
            xing = header + bytes(side_info) + b"Xing" + struct.pack(">II", 1, count)
            file.write(xing.ljust(_mp3_frame_size(header), b"\0"))
        file.write(content[start : start + size])


def _mp3_frame_size(head: bytes) -> int:
    """0 if this is not the header of a frame."""
    if len(head) < 4 or head[0] != 0xFF or head[1] & 0xE6 != 0xE2 or head[1] >> 3 & 3 not in _MPEG:
        return 0
    if head[2] >> 4 in (0, 15) or head[2] >> 2 & 3 == 3:
        return 0
    samples, rate, _ = mp3_format(head)
    return samples * 125 * _MPEG[head[1] >> 3 & 3][2][head[2] >> 4] // rate + (head[2] >> 1 & 1)


def ogg_links(content: mmap.mmap) -> tuple[list[int], bool]:
    """Where each of the streams that were chained into one file begins, and whether the last is whole."""
    starts, place, flags = [], 0, 0
    while len(page := content[place : place + 27 + 255]) > 27 and page.startswith(b"OggS"):
        if page[5] & _OGG_BEGINS and not flags & _OGG_BEGINS:
            starts.append(place)
        flags, place = page[5], place + 27 + page[26] + sum(page[27 : 27 + page[26]])
    return starts, bool(flags & _OGG_ENDS) and place <= len(content)
