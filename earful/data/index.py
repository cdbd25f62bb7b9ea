"""Manifests as one memory-mapped file of columns: parsing millions of cuts takes minutes and gigabytes.

The file holds the text of each string column end to end, then each column of numbers, then its layout
and a checksum.
"""

import fcntl
import hashlib
import io
import json
import logging
import mmap
import os
import shutil
import tempfile
import zlib
from array import array
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import IO, Any

import numpy as np

from earful.data.manifest import Cut, parse_cuts, read_manifest
from earful.disk import atomic
from earful.disk.identity import digest_of, file_digest
from earful.errors import UserError

logger = logging.getLogger(__name__)

_VERSION = 3
_STRINGS = ("id", "speaker", "text", "path")
_NUMBERS = ("channel", "start", "samples", "id_key", "group_key", "audio_key", "transcript")
_WORTH_KEEPING = 2**20  # Bytes of manifests. Less is parsed in about a second.
_LAYOUT_BYTES, _CHECKSUM_BYTES = 1024, 4
_BLOCK = 2**20


def key_of(name: str) -> int:
    """Stands for a name in arrays. Sorting by it is a shuffle that is the same on every machine."""
    return int.from_bytes(hashlib.sha256(encoded(name)).digest()[:8]) - 2**63


def encoded(text: str) -> bytes:
    return text.encode(errors="surrogatepass")  # File names need not be valid Unicode.


@dataclass(frozen=True)
class Index:
    """Columns are in the manifests' order. `order` lists the distinct cuts by id."""

    content: mmap.mmap | bytes
    layout: dict[str, Any]  # name -> (byte offset, count)

    def numbers(self, name: str) -> np.ndarray:
        offset, count = self.layout[name]
        return np.frombuffer(self.content, np.int64, count, offset)

    def strings(self, name: str) -> tuple[memoryview, np.ndarray]:
        """A column's bytes, and the bounds of each cut's part of them."""
        offset, count = self.layout[name]
        return memoryview(self.content)[offset : offset + count], self.numbers(f"{name}_bounds")


def open_index(manifests: Sequence[Path]) -> Index:
    """The index of large manifests is kept beside the first of them, until one of them changes."""
    present = [path for path in manifests if path.is_file()]
    if len(present) == len(manifests) and sum(path.stat().st_size for path in present) >= _WORTH_KEEPING:
        try:
            return _open_kept(manifests)
        except OSError as error:
            logger.warning("The manifests' index cannot be kept (%s), so each start builds it.", error)
        with atomic.naming(tempfile.gettempdir()), tempfile.TemporaryFile() as file:
            _write(manifests, file, "", tempfile.TemporaryFile)
            return _map(file)
    _write(manifests, small := io.BytesIO(), "", io.BytesIO)
    return _index_of(small.getvalue())


def _open_kept(manifests: Sequence[Path]) -> Index:
    folder, inputs = manifests[0].parent, digest_of([_VERSION, *map(file_digest, manifests)])
    path = folder / f".index-{digest_of(os.path.relpath(manifest, folder) for manifest in manifests)}"

    def current() -> Index | None:
        with suppress(FileNotFoundError, ValueError), path.open("rb") as file:
            intact = _checksum(file, file.seek(0, os.SEEK_END) - _CHECKSUM_BYTES) == file.read()
            if intact and (index := _map(file)).layout["inputs"] == inputs:
                return index
        return None

    if index := current():
        return index
    with path.with_suffix(".lock").open("a") as lock:
        fcntl.lockf(lock, fcntl.LOCK_EX)  # One rank builds it, and the others find it built.
        if index := current():
            return index
        logger.info("Indexing the manifests, once.")
        with atomic.replacing(path) as scratch, scratch.open("w+b") as file:
            _write(manifests, file, inputs, lambda: tempfile.TemporaryFile(dir=folder))  # noqa: SIM115
            return _map(file)


def _checksum(file: IO[bytes], size: int) -> bytes:
    """Of the first `size` bytes, which it leaves the file after."""
    file.seek(0)
    crc = 0
    for first in range(0, size, _BLOCK):
        crc = zlib.crc32(file.read(min(_BLOCK, size - first)), crc)
    return crc.to_bytes(_CHECKSUM_BYTES)


def _map(file: IO[bytes]) -> Index:
    file.flush()
    return _index_of(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


def _index_of(content: mmap.mmap | bytes) -> Index:
    return Index(content, json.loads(content[-_LAYOUT_BYTES - _CHECKSUM_BYTES : -_CHECKSUM_BYTES]))


def _write(manifests: Sequence[Path], file: IO[bytes], inputs: str, scratch: Callable[[], IO[bytes]]) -> None:
    layout: dict[str, Any] = {"inputs": inputs}
    columns = {name: array("q") for name in _NUMBERS} | {
        f"{name}_bounds": array("q", [0]) for name in _STRINGS
    }
    known: dict[str, tuple[int, int]] = {}  # id -> (row, hash of its audio)
    with ExitStack() as stack:
        texts = [stack.enter_context(scratch()) for _ in _STRINGS]
        bounds = [columns[f"{name}_bounds"] for name in _STRINGS]
        text_bounds = columns["text_bounds"]
        for manifest in manifests:
            for cut in chain.from_iterable(read_manifest(manifest, _parse_file_cuts)):
                row, audio = known.get(cut.id, (None, hash(cut[3:7])))
                if audio != hash(cut[3:7]):
                    raise UserError(
                        f"{manifest} gives the id {cut.id} to a second piece of audio, in {cut.path}. Labels "
                        "are stored by id, so make the ids unique."
                    )
                if row is not None and not (cut.text and text_bounds[row] == text_bounds[row + 1]):
                    continue  # A repeat counts only if it brings the transcript.
                known[cut.id] = len(text_bounds) - 1, audio
                for value, text, ends in zip(cut[:4], texts, bounds, strict=True):
                    ends.append(ends[-1] + text.write(encoded(value)))
                group = cut.speaker.casefold() or cut.recording
                numbers = (*cut[4:7], key_of(cut.id), key_of(group), _audio_key(cut), cut.transcript)
                for name, number in zip(_NUMBERS, numbers, strict=True):
                    columns[name].append(number)
        for name, text in zip(_STRINGS, texts, strict=True):
            layout[name] = file.tell(), text.tell()
            text.seek(0)
            shutil.copyfileobj(text, file)
    if not known:
        raise UserError(f"There are no cuts in {', '.join(map(str, manifests))}. Prepare the corpus again.")
    columns["order"] = array("q", (known[id][0] for id in sorted(known)))
    file.write(bytes(-file.tell() % 8))
    for name, column in columns.items():
        layout[name] = file.tell(), len(column)
        file.write(column)
    file.write(json.dumps(layout).encode().ljust(_LAYOUT_BYTES))
    file.write(_checksum(file, file.tell()))


def _audio_key(cut: Cut) -> int:
    """Stands for what the cut sounds like. It is 0 if the manifest does not tell."""
    return 1 + zlib.crc32(encoded(f"{cut.checksum} {cut.channel} {cut.start}")) if cut.checksum else 0


def _parse_file_cuts(fields: dict[str, Any]) -> list[Cut]:
    cuts = parse_cuts(fields)
    if any(cut.path.endswith("|") for cut in cuts):
        raise UserError(
            f"the audio of cut {fields['id']} comes from a command. `earful prepare --allow-commands 1` on "
            "this manifest stores it."
        )
    return cuts
