"""Whether the audio is still what was labelled."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from earful.audio.members import file_of
from earful.data.cuts import CutTable
from earful.io import atomic
from earful.io.identity import digest_of, file_digest, stamp
from earful.runtime.prefetch import prefetch

logger = logging.getLogger(__name__)

_MOST_SHARDS = 2**17


def audio_fingerprint(cuts: CutTable, note: Path, workers: int) -> str:
    """Of the files' content. `note` remembers it for as long as no file is touched."""
    stamps = digest_of((path, state) for path, state in zip(cuts.paths, _stamps(cuts), strict=True))
    with suppress(FileNotFoundError, ValueError):
        fingerprint, check = note.read_text().split()
        if check == digest_of([stamps, fingerprint]):
            return fingerprint
    logger.info("Reading the audio, to tell whether it is new.")
    files = dict.fromkeys(map(file_of, cuts.paths))
    digests = dict(zip(files, prefetch(file_digest, files, workers), strict=True))
    fingerprint = digest_of(
        f"{digests[file]}{path.removeprefix(file)}" if (file := file_of(path)) != path else digests[path]
        for path in cuts.paths
    )
    with suppress(OSError):  # It only saves time.
        atomic.write(note, f"{fingerprint} {digest_of([stamps, fingerprint])}")
    return fingerprint


def fingerprint_by_time(cuts: CutTable) -> str:
    """What the labels of commit e242c7c have in its place."""
    return digest_of(found and found[:2] for found in _stamps(cuts))


def _stamps(cuts: CutTable) -> Iterator[tuple[int, int, int] | None]:
    return map(lru_cache(_MOST_SHARDS)(stamp), map(file_of, cuts.paths))
