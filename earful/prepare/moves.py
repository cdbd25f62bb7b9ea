"""Telling a corpus that was moved or renamed from another one."""

import os
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from earful.audio.members import file_of
from earful.data.cuts import read_cuts
from earful.data.manifest import Cut, find_manifests
from earful.errors import UserError, some_of
from earful.io.identity import file_digest
from earful.prepare.audit import audited_checksums
from earful.prepare.copies import names_a_copy
from earful.prepare.download import DOWNLOADS
from earful.prepare.ledger import SEPARATOR, Ledger, in_brief
from earful.prepare.manifests import SUBSET_HOURS, manifest_name
from earful.prepare.naming import Piece, match_earlier_cuts

NAMED_CORPORA = ("sample", *DOWNLOADS)


def origin_of(source: str) -> str:
    return source if source in NAMED_CORPORA else str(Path(source).resolve())


def _exists(origin: str) -> bool:
    return origin in NAMED_CORPORA or os.path.lexists(origin)


def sources_left_in_copies(sources: Iterable[str], folder: Path) -> dict[str, str]:
    """Of the sources that are gone, those whose audio is all in our copies, with their corpus's name."""
    gone = [source for source in sources if not _exists(source)]
    found: dict[str, str] = {}
    for ledger in Ledger.all_in(folder) if gone else ():
        places = set((ledger.source or "").split(SEPARATOR))
        if own := [source for source in gone if places.issuperset(origin_of(source).split(SEPARATOR))]:
            paths = {cut.path for cuts in ledger.cuts(ledger.manifests).values() for cut in cuts}
            if paths and all(map(names_a_copy, paths)):
                found |= dict.fromkeys(own, ledger.corpus)
    return found


def refuse_replacing_others(
    ledger: Ledger, before: Mapping[str, list[Cut]], pieces: list[Piece], origin: str
) -> None:
    """A manifest of another source is replaced only by the same corpus: one that was moved, copied or packed.

    `before` has the cuts that are to be replaced, by split.
    """
    heard = {key for piece in pieces for key in (piece.facts.checksum, piece.facts.path)}
    bare = heard - {piece.facts.checksum for piece in pieces if piece.text}
    for split, cuts in before.items():
        manifest = manifest_name(ledger.corpus, split)
        if not cuts or split in SUBSET_HOURS or not (others := ledger.other_sources(manifest, origin)):
            continue
        unchecked = {split: [cut for cut in cuts if not cut.checksum]}  # Older manifests have no checksums.
        same = {cut.id for cut in match_earlier_cuts(pieces, unchecked).values()}
        lost = [cut for cut in cuts if cut.id not in same and heard.isdisjoint([cut.checksum, cut.path])]
        silenced = [cut for cut in cuts if cut.text and cut.checksum in bare]
        if len(lost) < len(cuts):  # Much is the same, so what is gone from its source was given up.
            lost = [cut for cut in lost if _exists(file_of(cut.path))] if any(map(_exists, others)) else []
        if lost or silenced:
            loss = f"{len(lost):,} cuts" if lost else f"{len(silenced):,} transcripts"
            raise UserError(
                f"{ledger.path.with_name(manifest)} was made from {some_of(others)}. It would lose {loss} "
                f"to {in_brief(origin)}, whose corpus has the same name. To keep both, name them in one "
                "command, or give another --manifest-dir. To replace that manifest, delete it."
            )


def former_name(ledger: Ledger, pieces: list[Piece], named: Collection[str], moved: bool) -> Ledger | None:
    """The ledger under which just these pieces were prepared, before their source got another name.

    That source must be gone, unless the user says that it has `moved`. `named` are this command's corpora.
    """

    def is_gone(other: Ledger) -> bool:
        places = [other.source or "", *(other.source or "").split(SEPARATOR)]
        return moved or not any(map(_exists, places))

    def holds_them(other: Ledger) -> bool:
        checksums = {piece.facts.checksum for piece in pieces}  # The journal outlasts a damaged manifest.
        return audited_checksums(other.journal) == checksums or _lists_just(other, pieces)

    others = () if ledger.inputs or not pieces else Ledger.all_in(ledger.path.parent)
    found = [other for other in others if other.corpus not in named and is_gone(other) and holds_them(other)]
    return found[0] if len(found) == 1 else None


def _lists_just(ledger: Ledger, pieces: list[Piece]) -> bool:
    cuts = ledger.cuts(ledger.all_manifests)
    same = match_earlier_cuts(pieces, cuts)
    # Where older cuts have no checksums, the files that are left must stand in.
    unchecked = {(cut.path, pieces[place].facts.path) for place, cut in same.items() if not cut.checksum}
    return len(pieces) == len(same) == len({cut.id for listed in cuts.values() for cut in listed}) and all(
        file_digest(then) in (None, file_digest(now)) for then, now in unchecked
    )


def require_same_cuts(
    before: dict[str, list[Cut]], splits: dict[str, list[Piece]], origin: str, folder: Path
) -> None:
    """What `--moved 1` asks for."""
    then = {(split, cut.id): cut for split in splits for cut in before.get(split, [])}
    now = {(split, piece.id): piece for split, pieces in splits.items() for piece in pieces}
    differing = sum(
        not (key in now and key in then and now[key].has_audio_of(then[key])) for key in then | now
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
