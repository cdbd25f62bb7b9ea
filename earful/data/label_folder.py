"""Labels on disk. docs/formats.md describes the folder."""

import hashlib
import json
import logging
import os
import tokenize
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from earful.data.columns import Writer, open_columns
from earful.data.index import encoded
from earful.data.labels import DTYPE, LabelStore, write_table
from earful.errors import UserError
from earful.io import atomic
from earful.io.identity import digest_of, stamp
from earful.io.json_lines import fits, parse_json
from earful.io.ownership import EARLIER, OwnFiles
from earful.migrations.ownership import is_label_file

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
UNFINISHED = ".unfinished-"
INFO = "info.json"
_LABELS = "labels.bin"
_INDEX = "index.json"
_CENTROIDS = "centroids.npy"
_AUDIO = "audio.bin"
FILES = (_LABELS, _INDEX, _CENTROIDS, _AUDIO, INFO)
_AUDIO_DTYPE = np.dtype("<i8")
_ALWAYS_VERIFIED = 2**27  # Bytes. A larger labels.bin is read through only when it may have changed.
_REMEDY = "Run `earful label` on these manifests, or name other labels with --label-dir."


class BadLabels(UserError):
    """They are absent or damaged, so nothing is lost by making them again."""


def own_files(folder: Path) -> OwnFiles:
    return OwnFiles(folder, "--label-dir", together=FILES, unlisted=is_label_file)


def write_labels(
    folder: Path,
    labelled: Iterable[tuple[str, np.ndarray]],
    info: dict[str, Any],
    centroids: np.ndarray | None = None,
    audio_keys: np.ndarray | None = None,
) -> None:
    """Store a stream of (cut id, labels). `info` has at least `num_clusters` and `label_rate`."""
    lengths = {}
    digest = hashlib.sha256()
    with own_files(folder).replacing(FILES) as scratch:
        with atomic.naming(scratch[_LABELS]), scratch[_LABELS].open("wb") as file:
            for cut_id, labels in labelled:
                packed = labels.astype(DTYPE).tobytes()
                file.write(packed)
                digest.update(encoded(cut_id) + b"\n" + packed)
                lengths[cut_id] = len(labels)
        atomic.fill(scratch[_INDEX], json.dumps(lengths))
        info = {"format_version": FORMAT_VERSION, **info, "identity": digest.hexdigest()[:16]}
        if centroids is not None:
            atomic.fill(scratch[_CENTROIDS], centroids)
            info["centroids"] = digest_of([centroids.tobytes()])
        if audio_keys is not None:
            atomic.fill(scratch[_AUDIO], audio_keys.astype(_AUDIO_DTYPE).tobytes())
        atomic.fill(scratch[INFO], info)
        _keep_replaced_labels(folder, info["identity"])


def refresh(folder: Path, info: dict[str, Any], audio_keys: np.ndarray) -> None:
    """For labels that are still right: bring their description up to date, if the folder can be written."""
    if not os.access(folder, os.W_OK):
        return
    contents = {
        _AUDIO: audio_keys.astype(_AUDIO_DTYPE).tobytes(),
        INFO: atomic.as_bytes(read_info(folder) | info),
    }
    for name, content in contents.items():
        if not (folder / name).exists() or (folder / name).read_bytes() != content:
            own_files(folder).write({name: content})


def _keep_replaced_labels(folder: Path, new_identity: str) -> None:
    try:
        identity = read_labels(folder).identity
    except BadLabels:
        return
    if identity == new_identity:
        return
    kept = folder / EARLIER / identity
    kept.mkdir(parents=True, exist_ok=True)
    for name in FILES:
        if (folder / name).exists():
            atomic.link(folder / name, kept / name)
    logger.info("The labels that were there are kept in %s, for runs that began with them.", kept)


def earlier_labels(folder: Path, identity: str | None) -> Path | None:
    """Where those labels are, if `earful label` has replaced them."""
    kept = folder / EARLIER / (identity or "")
    return kept if (kept / INFO).is_file() and stored_info(folder).get("identity") != identity else None


def read_info(folder: Path) -> dict[str, Any]:
    if not (folder / INFO).is_file():
        raise BadLabels(f"There are no labels in {folder}: it has no {INFO}. {_REMEDY}")
    with _reading(folder, _REMEDY):
        info = parse_json((folder / INFO).read_bytes())
        if not fits(info, format_version=int, num_clusters=int, label_rate=(int, float), identity=str):
            raise ValueError(f"{INFO} does not describe labels")
        if info["format_version"] > FORMAT_VERSION:
            raise UserError(f"The labels in {folder} come from a newer Earful. Upgrade it.")
        return info | {"source": dict(info.get("source", {}))}


def stored_info(folder: Path) -> dict[str, Any]:
    """Empty if there is none. The labels themselves may be damaged."""
    try:
        return read_info(folder)
    except BadLabels:
        return {}


def read_labels(folder: Path, remedy: str = _REMEDY) -> LabelStore:
    info = read_info(folder)

    def verify_and_index(writer: Writer) -> None:
        lengths = parse_json((folder / _INDEX).read_bytes())
        if len(labels) != sum(lengths.values()):
            raise ValueError(f"{_LABELS} does not have the size that {_INDEX} states")
        _verify(folder / _LABELS, lengths, info["identity"])
        audio_keys = np.fromfile(folder / _AUDIO, _AUDIO_DTYPE) if (folder / _AUDIO).exists() else None
        if audio_keys is not None and len(audio_keys) != len(lengths):
            raise ValueError(f"{_AUDIO} does not have the size that {_INDEX} states")
        write_table(writer, lengths, audio_keys)

    with _reading(folder, remedy):
        labels = np.memmap(folder / _LABELS, DTYPE, mode="r")
        kept = folder / ".index" if labels.nbytes > _ALWAYS_VERIFIED else None
        state = digest_of([info["identity"], *(stamp(folder / name) for name in (_LABELS, _INDEX, _AUDIO))])
        return LabelStore(
            labels, open_columns(kept, state, verify_and_index, "the labels"), info, str(folder), remedy
        )


def read_centroids(folder: Path) -> np.ndarray:
    info = read_info(folder)
    if not (folder / _CENTROIDS).is_file():
        raise BadLabels(
            f"{folder} has no {_CENTROIDS}. Make labels with `earful label`, without --from-fairseq."
        )
    with _reading(folder, _REMEDY):
        try:
            centroids = np.load(folder / _CENTROIDS)
        except (ValueError, EOFError, SyntaxError, tokenize.TokenError):
            raise ValueError(f"{_CENTROIDS} is not a whole array") from None
        if info.get("centroids") not in (None, digest_of([centroids.tobytes()])):
            raise ValueError(f"{_CENTROIDS} has changed since it was written")
        return centroids


def _verify(path: Path, lengths: dict[str, int], identity: str) -> None:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        for cut_id, count in lengths.items():
            digest.update(encoded(cut_id) + b"\n" + file.read(count * DTYPE.itemsize))
    if digest.hexdigest()[:16] != identity:
        raise ValueError(f"{_LABELS} or {_INDEX} has changed since it was written")


@contextmanager
def _reading(folder: Path, remedy: str) -> Iterator[None]:
    try:
        with atomic.naming(folder):
            yield
    except (FileNotFoundError, ValueError, TypeError, AttributeError) as error:
        raise BadLabels(f"The labels in {folder} are damaged ({error}). {remedy}") from error
