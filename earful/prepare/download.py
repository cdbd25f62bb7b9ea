"""The corpora that go by a name: LibriSpeech, downloaded from OpenSLR, and the bundled sample."""

import csv
import hashlib
import http.client
import logging
import re
import shutil
import ssl
import sys
import urllib.error
import urllib.request
from collections.abc import Collection
from contextlib import suppress
from functools import cache
from pathlib import Path

import tenacity
from tqdm import tqdm

from earful.audio.reading import read_audio
from earful.audio.writing import writing_audio
from earful.batch import SAMPLE_RATE
from earful.errors import UserError, some_of
from earful.io import atomic, locks
from earful.io.space import shortage

if sys.version_info >= (3, 11, 4):
    import tarfile
else:  # Debian 12 has Python 3.11.2, whose tarfile has no filters.
    from backports import tarfile  # type: ignore[no-redef]

logger = logging.getLogger(__name__)

DEFAULT_MIRROR = "https://www.openslr.org/resources"
# name -> (OpenSLR resource, splits)
DOWNLOADS = {
    "mini-librispeech": (31, ("dev-clean-2", "train-clean-5")),
    "librispeech": (
        12,
        (
            "dev-clean",
            "dev-other",
            "test-clean",
            "test-other",
            "train-clean-100",
            "train-clean-360",
            "train-other-500",
        ),
    ),
}
_ATTEMPTS = 6  # In a row without a new byte, over half a minute.
_TIMEOUT_SECONDS = 60
_NETWORK_ERRORS = (
    urllib.error.URLError,
    http.client.HTTPException,
    ConnectionError,
    TimeoutError,
    ssl.SSLError,
)
_CONTENT_RANGE = re.compile(r"bytes (\d+)-\d+/(\d+)?")
_UNPACKED = 1.05  # Times an archive's size: FLAC does not compress.

SAMPLE_DATA = Path(__file__).with_name("sample_data")  # Synthetic speech, from local/make_sample.py.


def download_corpus(name: str, folder: Path, mirror: str) -> list[Path]:
    """Return the corpus's split folders, fetching those that `folder`/LibriSpeech lacks."""
    resource, names = DOWNLOADS[name]
    base = f"{mirror.rstrip('/')}/{resource}"
    splits = [folder / "LibriSpeech" / split for split in names]
    missing = {folder / f"{split.name}.tar.gz": split for split in splits if not split.is_dir()}
    if missing:
        with locks.exclusive(folder / ".download.lock", "`earful prepare`", "--download-dir"):
            splits[0].parent.mkdir(exist_ok=True)
            checksums = _read_checksums(f"{base}/md5sum.txt", folder / f"{name}.md5sum.txt", missing)
            sizes = [_size(archive) or _announced_size(f"{base}/{archive.name}") for archive in missing]
            downloaded = sum(_size(_partial(archive)) for archive in missing)
            _require_space(folder, _UNPACKED * sum(sizes) + max(sizes) - downloaded)
            for archive, split in missing.items():
                _install(f"{base}/{archive.name}", archive, checksums[archive.name], split)
    return splits


def _install(url: str, archive: Path, checksum: str, split: Path) -> None:
    """An archive under its plain name was put there by someone else, and is left as it is."""
    path = archive if archive.exists() else _fetch(url, _partial(archive))
    with atomic.naming(path), path.open("rb") as file:
        intact = hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest() == checksum
    if intact:
        _unpack(path, split)
    _partial(archive).unlink(missing_ok=True)
    if not intact:
        remedy = f"Move {archive} away, and run" if path == archive else "It is discarded. Run"
        raise UserError(f"{archive.name} has the wrong checksum. {remedy} the command again.")


def _partial(archive: Path) -> Path:
    return archive.with_name(archive.name + ".part")


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _announced_size(url: str) -> int:
    """0 if the server does not tell."""
    with suppress(*_NETWORK_ERRORS, ValueError):
        request = urllib.request.Request(url, method="HEAD")
        with urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS) as response:
            return int(response.headers["Content-Length"] or 0)
    return 0


def _require_space(folder: Path, size: float) -> None:
    if lack := shortage([(folder, size)]):
        raise UserError(
            f"The download needs {lack}. Free some space, or name another disk with --download-dir."
        )


def _read_checksums(url: str, path: Path, archives: Collection[Path]) -> dict[str, str]:
    if not path.exists():
        _partial(path).unlink(missing_ok=True)
        _fetch(url, _partial(path)).replace(path)
    lines = [line.split() for line in path.read_text(errors="replace").splitlines()]
    checksums = {Path(words[1].lstrip("*")).name: words[0].lower() for words in lines if len(words) == 2}
    if unlisted := [archive.name for archive in archives if archive.name not in checksums]:
        path.unlink()
        raise UserError(f"{url} has no checksum for {some_of(unlisted)}. Name another server with --mirror.")
    return checksums


def _fetch(url: str, path: Path) -> Path:
    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(_is_transient),
        stop=tenacity.stop_after_attempt(_ATTEMPTS),
        wait=tenacity.wait_exponential(),
        before_sleep=lambda state: logger.warning("%s is not answering well. Trying again.", url),
        reraise=True,
    )
    try:
        while not retrying(_append_more, url, path):
            pass
    except _NETWORK_ERRORS as error:
        raise UserError(
            f"Could not download {url}: {getattr(error, 'reason', error)}. Run the command again to resume, "
            "name another server with --mirror, or give the path of a copy that you have."
        ) from error
    return path


def _is_transient(error: BaseException) -> bool:
    if isinstance(error, urllib.error.HTTPError):
        return error.code >= 500 or error.code in (408, 429)
    if isinstance(error, urllib.error.URLError):  # Not an unknown host, or a bad certificate.
        return isinstance(error.reason, ConnectionError | TimeoutError)
    return isinstance(error, _NETWORK_ERRORS)


def _append_more(url: str, path: Path) -> bool:
    """Return whether the file is whole. It never shrinks, and a transfer that added to it is no failure."""
    have = _size(path)
    request = urllib.request.Request(url, headers={"Range": f"bytes={have}-"} if have else {})
    try:
        with urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS) as response:
            place, total = _extent(response, have)
            _require_space(path.parent, (1 + _UNPACKED) * (total or 0) - have)
            bar = tqdm(
                desc=path.stem,
                total=total,
                initial=have,
                unit="B",
                unit_scale=True,
                disable=None,
                leave=False,
            )
            with bar, path.open("ab") as file:
                while chunk := response.read1(2**20):
                    with atomic.naming(path):
                        bar.update(file.write(chunk[max(0, have - place) :]))
                        file.flush()
                    place += len(chunk)
    except _NETWORK_ERRORS as error:
        if getattr(error, "code", None) == http.HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            return True  # Nothing is left. The checksum tells whether that is so.
        if _size(path) == have:
            raise
        return False
    if total is None:  # Only asking again tells.
        return _size(path) == have
    if _size(path) == have < total:
        raise ConnectionError("the server closed the connection early")
    return _size(path) >= total


def _extent(response: http.client.HTTPResponse, asked: int) -> tuple[int, int | None]:
    """Where in the file the answer begins, and the size of the file if the server tells."""
    if response.status != http.HTTPStatus.PARTIAL_CONTENT:
        length = response.headers["Content-Length"]
        return 0, int(length) if length else None
    found = _CONTENT_RANGE.match(response.headers["Content-Range"] or "")
    first, total = (int(found[1]), found[2]) if found else (asked, None)
    if first > asked:
        raise http.client.HTTPException("the server sent another part than it was asked for")
    return first, int(total) if total else None


def _unpack(archive: Path, split: Path) -> None:
    logger.info("Unpacking %s.", split.name)
    scratch = archive.with_name(f".{split.name}.unpacking")
    shutil.rmtree(scratch, ignore_errors=True)
    try:
        with atomic.naming(split), tarfile.open(archive, "r|gz") as tar:
            tar.extractall(scratch, filter="data")
        (scratch / "LibriSpeech" / split.name).rename(split)
    except (tarfile.TarError, FileNotFoundError) as error:
        raise UserError(f"{archive} is no archive of a LibriSpeech split ({error}). Delete it.") from error
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def unpack_sample(folder: Path) -> list[Path]:
    """Write the sample to `folder`/sample in LibriSpeech's layout, and return its splits."""
    root = folder / "sample"
    scratch = folder / ".sample.unpacking"
    if not root.is_dir():
        with (
            locks.exclusive(folder / ".sample.lock", "`earful prepare`", "--download-dir"),
            atomic.naming(root),
        ):
            shutil.rmtree(scratch, ignore_errors=True)
            _write_sample(scratch)
            scratch.rename(root)
    return sorted(path for path in root.iterdir() if path.is_dir())


def _write_sample(root: Path) -> None:
    audio_of = cache(lambda voice: read_audio(str(SAMPLE_DATA / f"{voice}.opus")))
    with (SAMPLE_DATA / "utterances.tsv").open(newline="") as table:
        for row in csv.DictReader(table, delimiter="\t"):
            voice, chapter, _ = row["id"].split("-")
            place = root / row["split"] / voice / chapter
            with writing_audio(place / f"{row['id']}.flac", SAMPLE_RATE, 1) as append:
                append(audio_of(voice)[int(row["start"]) : int(row["end"])])
            with (place / f"{voice}-{chapter}.trans.txt").open("a") as transcripts:
                print(row["id"], row["text"], file=transcripts)
