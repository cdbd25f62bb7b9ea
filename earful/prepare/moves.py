"""Telling a corpus that was moved or renamed from another one."""

import os
from collections.abc import Iterable
from pathlib import Path

from earful.data.cuts import read_cuts
from earful.data.manifest import Cut, find_manifests
from earful.errors import UserError
from earful.prepare.auditor import audited_checksums
from earful.prepare.download import DOWNLOADS
from earful.prepare.ledger import SEPARATOR, Ledger
from earful.prepare.naming import Piece, recognise

NAMED = ("sample", *DOWNLOADS)


def origin_of(source: str) -> str:
    return source if source in NAMED else str(Path(source).resolve())


def former_name(ledger: Ledger, pieces: list[Piece], origins: Iterable[str], moved: bool) -> Ledger | None:
    """The ledger under which most of these pieces were prepared, before their source got another name.

    That source must be gone, unless the user says that it has `moved`. `origins` are all that were named.
    """
    for other in Ledger.all_in(ledger.path.parent):
        places = [other.source or "", *(other.source or "").split(SEPARATOR)]
        gone = not any(place in NAMED or os.path.lexists(place) for place in places)
        if other.path != ledger.path and (gone or moved) and not any(map(other.lists, origins)):
            # The journal tells where a manifest is damaged, and the manifests where the journal is older.
            known = audited_checksums(other.journal)
            if 2 * len(known.intersection(piece.facts.checksum for piece in pieces)) > len(known):
                return other
            cuts = other.cuts()
            distinct = {cut.id for listed in cuts.values() for cut in listed}
            if 2 * len(recognise(pieces, cuts)) > len(distinct):
                return other
    return None


def require_same(
    before: dict[str, list[Cut]], splits: dict[str, list[Piece]], origin: str, folder: Path
) -> None:
    """What `--moved 1` asks for."""
    then = {(split, cut.id): cut for split, cuts in before.items() for cut in cuts}
    now = {(split, piece.id): piece for split, pieces in splits.items() for piece in pieces}
    differing = sum(
        not (key in now and key in then and now[key].sounds_like(then[key])) for key in then | now
    )
    if differing:
        sources = SEPARATOR.join(str(ledger.source) for ledger in Ledger.all_in(folder)) or "no source"
        raise UserError(
            f"{folder} was prepared from {sources}, and {origin} is not that at a new place: {differing:,} "
            "cuts differ. Give it a --manifest-dir of its own or, with run.sh, a --data-dir and an --exp-dir."
        )


def is_elsewhere(sources: Iterable[str], folder: Path) -> bool:
    """Whether the manifests in `folder` were made from other places than these, or need making again."""
    if not (ledgers := Ledger.all_in(folder)):
        return False
    if not all(any(ledger.lists(origin_of(source)) for ledger in ledgers) for source in sources):
        return True
    if any(not copy.startswith(f"{folder.resolve()}/") for ledger in ledgers for copy in ledger.copies):
        return True
    try:
        return read_cuts(find_manifests(folder)).missing_audio() is not None
    except UserError:
        return True
