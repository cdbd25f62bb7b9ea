"""converted/CORPUS and packed/CORPUS: copies of audio. Each is named by a hash, and is never renamed."""

import logging
import re
from collections.abc import Collection, Iterable
from pathlib import Path

from earful.audio.members import file_of
from earful.data.manifest import READERS_LOCK, Cut
from earful.disk import locks
from earful.disk.identity import file_digest
from earful.errors import UserError, some_of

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


def refuse_losing_packs(before: Iterable[Cut], checksums: Collection[str], recorded: Collection[str]) -> None:
    """A source is often deleted once it is packed, and then a pack is the only copy."""
    files = {file_of(cut.path) for cut in before if cut.checksum not in checksums}
    packs = [Path(file) for file in sorted(files) if file.endswith(".tar") and Path(file).name in recorded]
    if packs := list(filter(Path.exists, packs)):
        raise UserError(
            f"The source no longer has some of the audio in {some_of(packs)}. Restore it, or name "
            f"{packs[0].parent} as the source. To give that audio up, delete those packs."
        )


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
