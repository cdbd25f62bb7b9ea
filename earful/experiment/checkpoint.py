"""The checkpoint file. docs/formats.md describes its entries."""

import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch

from earful import atomic
from earful.errors import UserError, explain

FORMAT_VERSION = 1
Checkpoint = dict[str, Any]
_OLD_TORCH_MAGIC = pickle.dumps(torch.serialization.MAGIC_NUMBER, protocol=2)  # From before zip files.


class DamagedCheckpoint(UserError):
    def __init__(self, path: Path) -> None:
        super().__init__(f"{path} is damaged, or is not a checkpoint. Use an earlier one, or copy it again.")


class ForeignCheckpoint(UserError):
    def __init__(self, path: Path) -> None:
        super().__init__(f"{path} is not an Earful checkpoint. Name one that Earful wrote.")


def write_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    with atomic.replacing(path) as scratch, scratch.open("wb") as file:
        try:
            torch.save({"format_version": FORMAT_VERSION, **checkpoint}, file)
        except RuntimeError as error:
            if isinstance(error.__context__, OSError):  # torch hides a full disk behind an error of its own.
                raise error.__context__ from None
            raise


def read_checkpoint(path: Path, verify: bool = True) -> Checkpoint:
    """Without `verify` the tensors are mapped and not checked, which is cheap however large they are."""
    if path.is_dir():
        raise UserError(f"{path} is a folder. Name a checkpoint, such as {path / 'last.pt'}.")
    if not path.exists():
        raise UserError(f"The checkpoint {path} does not exist. Check the path.")
    with path.open("rb") as file:
        if file.read(len(_OLD_TORCH_MAGIC)) == _OLD_TORCH_MAGIC:
            raise ForeignCheckpoint(path)
    try:
        with zipfile.ZipFile(path) as archive:
            if verify and archive.testzip():  # torch.load ignores the checksums that torch.save writes.
                raise DamagedCheckpoint(path)
        checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=not verify)
    except pickle.UnpicklingError:
        if not verify:
            return read_checkpoint(path)  # Only the checksums can tell a damaged file from a foreign one.
        checkpoint = None
    except Exception as error:  # Damage can surface as nearly any error.
        if explain(error):
            raise
        raise DamagedCheckpoint(path) from error
    if not isinstance(checkpoint, dict) or not {"format_version", "model", "settings"} <= checkpoint.keys():
        raise ForeignCheckpoint(path)
    if checkpoint["format_version"] > FORMAT_VERSION:
        raise UserError(f"{path} comes from a newer Earful. Upgrade it.")
    return checkpoint
