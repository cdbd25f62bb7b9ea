"""Telling a corpus that was moved or renamed from another one."""

import os
from collections.abc import Collection, Iterable
from pathlib import Path

from earful.data.cuts import read_cuts
from earful.data.manifest import Cut, find_manifests
from earful.disk.identity import file_digest
from earful.errors import UserError
from earful.prepare.auditor import audited_checksums
from earful.prepare.download import DOWNLOADS
from earful.prepare.ledger import SEPARATOR, Ledger
from earful.prepare.naming import Piece, recognise

NAMED = ("sample", *DOWNLOADS)


def origin_of(source: str) -> str:
    return source if source in NAMED else str(Path(source).resolve())


def former_name(ledger: Ledger, pieces: list[Piece], named: Collection[str], moved: bool) -> Ledger | None:
    """The ledger under which just these pieces were prepared, before their source got another name.

    That source must be gone, unless the user says that it has `moved`. `named` are this command's corpora.
    """

    def is_gone(other: Ledger) -> bool:
        places = [other.source or "", *(other.source or "").split(SEPARATOR)]
        return moved or not any(place in NAMED or os.path.lexists(place) for place in places)

    def holds_them(other: Ledger) -> bool:
        checksums = {piece.facts.checksum for piece in pieces}  # The journal outlasts a damaged manifest.
        return audited_checksums(other.journal) == checksums or _lists_just(other, pieces)

    others = () if ledger.inputs else Ledger.all_in(ledger.path.parent)
    found = [other for other in others if other.corpus not in named and is_gone(other) and holds_them(other)]
    return found[0] if len(found) == 1 else None


def _lists_just(ledger: Ledger, pieces: list[Piece]) -> bool:
    cuts = ledger.cuts()
    same = recognise(pieces, cuts)
    # Where older cuts have no checksums, the files that are left must stand in.
    unchecked = {(cut.path, pieces[place].facts.path) for place, cut in same.items() if not cut.checksum}
    return len(pieces) == len(same) == len({cut.id for listed in cuts.values() for cut in listed}) and all(
        file_digest(then) in (None, file_digest(now)) for then, now in unchecked
    )


def require_same(
    before: dict[str, list[Cut]], splits: dict[str, list[Piece]], origin: str, folder: Path
) -> None:
    """What `--moved 1` asks for."""
    then = {(split, cut.id): cut for split in splits for cut in before.get(split, [])}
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


def has_namesake(sources: Iterable[str], folder: Path) -> bool:
    """Whether preparing these would replace the manifests of another source."""
    before = {place for ledger in Ledger.all_in(folder) for place in (ledger.source or "").split(SEPARATOR)}
    new = set(map(origin_of, sources)) - before
    return not {Path(place).name for place in new}.isdisjoint(Path(place).name for place in before)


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
