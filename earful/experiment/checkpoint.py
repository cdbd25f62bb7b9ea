"""The checkpoint file. docs/formats.md describes its entries."""

import errno
import hashlib
import pickle
import zipfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch

from earful.errors import UserError, explain
from earful.experiment.portable import portable_checkpoint
from earful.io import atomic
from earful.io.identity import file_digest
from earful.migrations.checkpoint import from_version_1

FORMAT_VERSION = 2
Checkpoint = dict[str, Any]
Loaded = TypeVar("Loaded")
_OLD_TORCH_MAGIC = pickle.dumps(torch.serialization.MAGIC_NUMBER, protocol=2)  # From before zip files.


class DamagedCheckpoint(UserError):
    def __init__(self, path: Path) -> None:
        super().__init__(f"{path} is damaged, or is not a checkpoint. Use an earlier one, or copy it again.")


class ForeignCheckpoint(UserError):
    def __init__(self, path: Path) -> None:
        super().__init__(f"{path} is not an Earful checkpoint. Name one that Earful wrote.")


def write_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    with atomic.replacing(path) as scratch, scratch.open("wb") as file:
        torch.save(portable_checkpoint(checkpoint) | {"format_version": FORMAT_VERSION}, file)


def unless_damaged(path: Path, read: Callable[[], Loaded]) -> Loaded:
    """Damage can surface as nearly any error, and so can a failing disk. Only damage fails every time."""

    def attempt() -> Loaded:
        try:
            with atomic.naming(path):
                return read()
        except Exception as error:
            # A damaged offset makes a seek invalid.
            if explain(error) and getattr(error, "errno", None) != errno.EINVAL:
                raise
            raise DamagedCheckpoint(path) from error

    with suppress(DamagedCheckpoint):
        return attempt()
    file_digest(path)  # torch's reader drops the system's error, and a plain read does not.
    return attempt()


def read_checkpoint(path: Path, verify: bool = True) -> Checkpoint:
    """Without `verify` the tensors are mapped and not checked, which is cheap however large they are."""
    if path.is_dir():
        raise UserError(f"{path} is a folder. Name a checkpoint, such as {path / 'last.pt'}.")
    if not path.exists():
        raise UserError(f"The checkpoint {path} does not exist. Check the path.")
    checkpoint = unless_damaged(path, partial(_load, path, verify))
    if not isinstance(checkpoint, dict) or not {"format_version", "model", "settings"} <= checkpoint.keys():
        raise ForeignCheckpoint(path)
    if checkpoint["format_version"] > FORMAT_VERSION:
        raise UserError(f"{path} comes from a newer Earful. Upgrade it.")
    return from_version_1(checkpoint) if checkpoint["format_version"] == 1 else checkpoint


def _load(path: Path, verify: bool) -> object:
    """`None` for another toolkit's file."""
    with path.open("rb") as file:
        if file.read(len(_OLD_TORCH_MAGIC)) == _OLD_TORCH_MAGIC:
            return None
    with zipfile.ZipFile(path) as archive:
        if verify and archive.testzip():  # torch.load ignores the checksums that torch.save writes.
            raise DamagedCheckpoint(path)
    try:
        return torch.load(path, map_location="cpu", weights_only=True, mmap=not verify)
    except pickle.UnpicklingError:  # Only the checksums can tell a damaged file from a foreign one.
        return None if verify else _load(path, verify=True)


def weights_identity(weights: Iterable[torch.Tensor]) -> str:
    digest = hashlib.sha256()
    for weight in weights:
        digest.update(weight.contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:16]
