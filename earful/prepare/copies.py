"""converted/CORPUS and packed/CORPUS: copies of audio. Each is named by a hash, and is never renamed."""

import re
from pathlib import Path

from earful.audio.members import file_of
from earful.io.identity import file_digest

COPIES, PACKS = "converted", "packed"
OUR_NAME = re.compile(r"\.*([0-9a-f]{24}\.flac|[\w-]+-\d{20}\.tar)(\.partial|\.output)?")


def is_copy(path: str, root: Path) -> bool:
    """`root` is the manifest folder, resolved. Users may keep audio of their own beside our copies."""
    inside = path.startswith((f"{root}/{COPIES}/", f"{root}/{PACKS}/"))
    return inside and bool(OUR_NAME.fullmatch(path.rpartition("/")[2]))


def is_pack(path: str) -> bool:
    """By its name, wherever it lies."""
    return path.endswith(".tar") and bool(OUR_NAME.fullmatch(path.rpartition("/")[2]))


def copy_name(address: str) -> str:
    """As in converted/CORPUS/HASH.flac: the part of a copy's address that outlasts a move."""
    return "/".join(address.split("/")[-3:])


def names_a_copy(address: str) -> bool:
    """In any manifest folder."""
    name = copy_name(file_of(address))
    return name.startswith((f"{COPIES}/", f"{PACKS}/")) and bool(OUR_NAME.fullmatch(name.rpartition("/")[2]))


def own_copy(address: str, root: Path) -> str | None:
    """Where the copy that a manifest names lies in `root`, if it does. The folder may have moved."""
    here = f"{root}/{copy_name(address)}"
    return here if names_a_copy(address) and Path(file_of(here)).exists() else None


def name_by_content(written: Path) -> Path:
    """Name a new copy by its content. One that is there already stays untouched, as a run may read it."""
    digest = file_digest(written)
    path = written.with_name(f"{digest}.flac")
    if file_digest(path) == digest:
        written.unlink()
    else:
        written.replace(path)
    return path
