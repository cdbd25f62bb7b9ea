"""Whether the audio is still what was labelled."""

import logging
from contextlib import suppress
from pathlib import Path

from earful.data.cuts import CutTable
from earful.disk import atomic
from earful.disk.identity import digest_of, file_digest, stamp
from earful.runtime.prefetch import prefetch

logger = logging.getLogger(__name__)


def audio_fingerprint(cuts: CutTable, note: Path, workers: int) -> str:
    """Of the files' content. `note` remembers it for as long as no file is touched."""
    stamps = digest_of((path, stamp(path)) for path in cuts.paths)
    with suppress(FileNotFoundError, ValueError):
        fingerprint, check = note.read_text().split()
        if check == digest_of([stamps, fingerprint]):
            return fingerprint
    logger.info("Reading the audio, to tell whether it is new.")
    files = dict.fromkeys(cuts.paths)
    digests = dict(zip(files, prefetch(file_digest, files, workers), strict=True))
    fingerprint = digest_of(digests[path] for path in cuts.paths)
    with suppress(OSError):  # It only saves time.
        atomic.write(note, f"{fingerprint} {digest_of([stamps, fingerprint])}")
    return fingerprint


def fingerprint_by_time(cuts: CutTable) -> str:
    """What the labels of commit e242c7c have in its place."""
    return digest_of((found := stamp(path)) and found[:2] for path in cuts.paths)
