"""What each copy of audio was made from, so that one is deleted only if its audio exists elsewhere."""

import json
import logging
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from itertools import chain, product
from pathlib import Path
from typing import NamedTuple

from earful.audio.members import file_of
from earful.data.manifest import READERS_LOCK, Cut
from earful.errors import some_of
from earful.io import atomic, locks
from earful.io.identity import file_digest, stamp
from earful.io.json_lines import read_lines
from earful.io.ownership import EARLIER
from earful.prepare.copies import COPIES, OUR_NAME, PACKS, copy_name, is_copy, names_a_copy
from earful.prepare.ledger import Ledger
from earful.prepare.manifests import cuts_in
from earful.prepare.naming import Piece

logger = logging.getLogger(__name__)


class Original(NamedTuple):
    path: str  # A file, a shard's member or a command. Where that is unknown, some other name for the audio.
    state: list[int] | None = None  # The file's size and time.
    checksum: str = ""


class Originals:
    """By the name of a copy, or of a pack's member. `None` marks one that has been given up."""

    def __init__(self, ledgers: Sequence[Ledger]) -> None:
        """The first of the `ledgers` takes over the records of the others."""
        self._record, self._root = ledgers[0].journal_of("originals"), ledgers[0].path.parent.resolve()
        self.of: dict[str, Original | None] = {}
        self._state = cache(_size_and_time)
        for ledger in ledgers:
            if not (record := ledger.journal_of("originals")).exists():
                self.of |= {name: Original(name) for name in map(copy_name, ledger.copies)}
            for line in read_lines(record):
                with suppress(ValueError, TypeError):
                    name, original = line
                    self.of[str(name)] = original and Original(*original)

    def is_intact(self, original: Original) -> bool:
        return original.state is not None and original.state == self._state(file_of(original.path))

    def update(
        self,
        before: Iterable[Cut],
        kept: Mapping[str, Original],
        pieces: Iterable[Piece],
        unpacked: Mapping[str, str],
    ) -> None:
        """Record that `pieces` take the place of the cuts `before`.

        `kept` has the last copies' originals, by address. `unpacked` has compressed shards, by their packs.
        """
        new: dict[str, Original | None] = dict.fromkeys(map(copy_name, unpacked))
        for cut in before:
            if names_a_copy(cut.path):
                new[copy_name(cut.path)] = new[copy_name(file_of(cut.path))] = None
        new |= {copy_name(address): original for address, original in kept.items()}
        for piece in pieces:
            if is_copy(file_of(piece.facts.path), self._root):
                path = unpacked.get(file_of(piece.utterance.path), piece.utterance.path)
                if is_copy(file_of(path), self._root):  # A copy does not vouch for itself.
                    original = Original(piece.id, None, piece.facts.checksum)
                    if known := self.of.get(copy_name(path)):
                        original = original._replace(path=known.path)
                else:
                    original = Original(path, self._state(file_of(path)), piece.facts.checksum)
                new[copy_name(piece.facts.path)] = original
        self.of |= new
        exists = cache(lambda file: (self._root / file).exists())
        lines = [json.dumps(entry) + "\n" for entry in self.of.items() if exists(file_of(entry[0]))]
        if lines or self._record.exists():
            atomic.write(self._record, "".join(lines))


def _size_and_time(file: str) -> list[int] | None:
    with suppress(OSError, ValueError):
        if found := stamp(file):
            return list(found[:2])
    return None


def sweep(ledger: Ledger, corpora: Collection[str]) -> None:
    """Delete the copies of `corpora` that no manifest names, and whose audio is not lost with them."""
    root, in_use = ledger.path.parent.resolve(), set(map(copy_name, ledger.copies))
    files = chain(*((root / store / corpus).glob("*") for store, corpus in product((COPIES, PACKS), corpora)))
    unused = {copy_name(str(path)) for path in files if OUR_NAME.fullmatch(path.name)} - in_use
    if not unused:
        return
    checksums = set()
    for folder in (root, *filter(Path.is_dir, (root / EARLIER).glob("*"))):
        for cut in cuts_in(folder):
            unused.discard(copy_name(file_of(cut.path)))
            checksums.add(cut.checksum)
    originals = Originals([ledger])
    recorded = set(map(file_of, originals.of))
    last = unused & {
        file_of(name)
        for name, original in originals.of.items()
        if original and not (original.checksum and original.checksum in checksums)
        if not originals.is_intact(original)
    }
    if last:  # Their manifest was damaged or deleted.
        logger.warning(
            f"No manifest names {some_of([root / name for name in sorted(last)])}, which may be the last "
            "copies of their audio. Move them to a folder of your own and prepare that, or delete them."
        )
    paths = [root / name for name in unused - last if name in recorded or _is_left_over(root / name)]
    if paths and not locks.is_free(root / READERS_LOCK, of_readers=True):
        logger.info(f"{len(paths):,} copies that no manifest names stay, as a run may be reading them.")
        return
    for path in paths:
        path.unlink()


def _is_left_over(path: Path) -> bool:
    """From an interrupted run. A file of the user's is not named after its own hash."""
    return path.name.startswith(".") or (path.suffix == ".flac" and file_digest(path) == path.stem)
