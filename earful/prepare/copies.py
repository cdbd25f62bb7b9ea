"""converted/CORPUS and packed/CORPUS: copies of audio. Each is named by a hash, and is never renamed."""

import logging
import re
from collections.abc import Collection, Iterable
from pathlib import Path

from earful.audio.members import file_of
from earful.data.manifest import READERS_LOCK, Cut
from earful.disk import locks
from earful.disk.identity import file_digest
from earful.errors import some_of

logger = logging.getLogger(__name__)

COPIES, PACKS = "converted", "packed"
_OUR_NAME = re.compile(r"\.*([0-9a-f]{24}\.flac|[\w-]+-\d{20}\.tar)(\.partial|\.output)?")


def is_copy(path: str, root: Path) -> bool:
    """`root` is the manifest folder, resolved. Users may keep audio of their own beside our copies."""
    inside = path.startswith((f"{root}/{COPIES}/", f"{root}/{PACKS}/"))
    return inside and bool(_OUR_NAME.fullmatch(path.rpartition("/")[2]))


def settle(written: Path, former: Path) -> Path:
    """Give a new copy its name. If it has a `former` one, manifests may have that, so it stays."""
    digest = file_digest(written)
    path = former if former.exists() else written.with_name(f"{digest}.flac")
    if file_digest(path) == digest:
        written.unlink()
    else:
        written.replace(path)
    return path


def only_copies(before: Iterable[Cut], checksums: Collection[str], recorded: Collection[str]) -> set[str]:
    """The packs with audio that is gone from the source, which may have been deleted once it was packed."""
    files = {file_of(cut.path) for cut in before if cut.checksum not in checksums}
    if kept := sorted(file for file in files if file.endswith(".tar") and Path(file).name in recorded):
        logger.warning(
            "These packs have audio that the source no longer has, so they stay, but the manifests leave it "
            f"out: {some_of(kept)}. To train on it, prepare their folder as the source."
        )
    return set(kept)


def sweep(folder: Path, in_use: Collection[str], recorded: Collection[str]) -> None:
    """Delete our copies that no manifest names, unless a run that began with earlier manifests is alive."""
    unused = [
        path
        for path in folder.glob("*")
        if _OUR_NAME.fullmatch(path.name)
        and str(path) not in in_use
        and (
            path.name[0] == "."
            or path.name in recorded
            or (path.suffix != ".tar" and file_digest(path) == path.stem)
        )
    ]
    if unused and not locks.is_free(folder.parents[1] / READERS_LOCK, of_readers=True):
        logger.info(
            "%d copies that no manifest names stay in %s, as a run may be reading them.", len(unused), folder
        )
        return
    for path in unused:
        path.unlink()
