"""Fetching the OpenSLR archives: resumable, checksummed, and unpacked once."""

import hashlib
import http.client
import logging
import shutil
import tarfile
import urllib.error
import urllib.request
from pathlib import Path

from tqdm import tqdm

from earful.errors import UserError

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
_ATTEMPTS = 5
_TIMEOUT_SECONDS = 60
_NETWORK_ERRORS = (urllib.error.URLError, http.client.HTTPException, ConnectionError, TimeoutError)


def download_corpus(name: str, folder: Path, mirror: str) -> list[Path]:
    """Return the corpus's split folders, fetching those that `folder`/LibriSpeech lacks."""
    resource, names = DOWNLOADS[name]
    base = f"{mirror.rstrip('/')}/{resource}"
    splits = [folder / "LibriSpeech" / split for split in names]
    if missing := [split for split in splits if not split.is_dir()]:
        splits[0].parent.mkdir(parents=True, exist_ok=True)
        checksums = _read_checksums(f"{base}/md5sum.txt", folder / f"{name}.md5sum.txt")
        for split in missing:
            archive = folder / f"{split.name}.tar.gz"
            if not archive.exists():
                _fetch(f"{base}/{archive.name}", archive)
            _verify(archive, checksums.get(archive.name))
            _unpack(archive, split)
    return splits


def _read_checksums(url: str, path: Path) -> dict[str, str]:
    if not path.exists():
        _fetch(url, path)
    lines = [line.split() for line in path.read_text(errors="replace").splitlines()]
    checksums = {Path(words[1].lstrip("*")).name: words[0].lower() for words in lines if len(words) == 2}
    if not any(name.endswith(".tar.gz") for name in checksums):
        path.unlink()
        raise UserError(f"{url} is not a list of checksums. Name another server with --mirror.")
    return checksums


def _fetch(url: str, path: Path) -> None:
    unfinished = path.with_name(path.name + ".part")
    for attempt in range(1, _ATTEMPTS + 1):
        try:
            _append_rest(url, unfinished)
            break
        except _NETWORK_ERRORS as error:
            if attempt == _ATTEMPTS or isinstance(error, urllib.error.URLError):  # Refused, not cut off.
                raise UserError(
                    f"Could not download {url}: {getattr(error, 'reason', error)}. Run the command again to "
                    "resume, name another server with --mirror, or give the path of a copy that you have."
                ) from error
            logger.warning("The download of %s broke off. Resuming.", path.name)
    unfinished.replace(path)


def _append_rest(url: str, path: Path) -> None:
    have = path.stat().st_size if path.exists() else 0
    request = urllib.request.Request(url, headers={"Range": f"bytes={have}-"} if have else {})
    try:
        response = urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS)
    except urllib.error.HTTPError as error:
        if error.code == http.HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            return  # Nothing is left. The checksum tells whether that is so.
        raise
    have = have if response.status == http.HTTPStatus.PARTIAL_CONTENT else 0
    length = response.headers["Content-Length"]
    total = have + int(length) if length else None
    bar = tqdm(
        desc=path.stem, total=total, initial=have, unit="B", unit_scale=True, disable=None, leave=False
    )
    with response, bar, path.open("ab" if have else "wb") as file:
        while chunk := response.read1(2**20):
            bar.update(file.write(chunk))
    if total and path.stat().st_size < total:
        raise ConnectionError("the server closed the connection early")


def _verify(archive: Path, checksum: str | None) -> None:
    if checksum is None:
        raise UserError(f"The server's md5sum.txt does not list {archive.name}. Name another with --mirror.")
    with archive.open("rb") as file:
        found = hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()
    if found != checksum:
        aside = archive.replace(archive.with_name(archive.name + ".damaged"))
        raise UserError(f"{archive.name} has the wrong checksum, and is now {aside}. Run the command again.")


def _unpack(archive: Path, split: Path) -> None:
    logger.info("Unpacking %s.", archive)
    scratch = archive.with_name(f".{split.name}.unpacking")
    shutil.rmtree(scratch, ignore_errors=True)
    try:
        with tarfile.open(archive, "r|gz") as members:
            members.extractall(scratch, filter="data")
        (scratch / "LibriSpeech" / split.name).rename(split)
    except (tarfile.TarError, FileNotFoundError) as error:
        raise UserError(
            f"{archive} is not the archive of a LibriSpeech split ({error}). Delete it."
        ) from error
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
