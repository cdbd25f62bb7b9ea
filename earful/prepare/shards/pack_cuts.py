"""Packs as a source: each recording in one comes with its cuts, so that the same cuts come back."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path

from earful.audio.members import file_of
from earful.data.manifest import Cut, Transcribed, read_manifest_cuts
from earful.errors import UserError
from earful.io.identity import stamp
from earful.io.json_lines import parse_json
from earful.prepare.copies import PACKS, is_pack
from earful.prepare.corpus import Corpus
from earful.prepare.ledger import Ledger
from earful.prepare.manifests import SUBSET_HOURS, as_cut, split_of
from earful.prepare.naming import Piece

SUFFIX = ".earful-cuts"
_VERSION = 1
_FIELDS = (
    "id",
    "recording",
    "channel",
    "start",
    "samples",
    "text",
    "transcript",
    "speaker",
    "language",
    "checksum",
)
Described = list[tuple[str, Cut]]  # With their splits.


def describe(pieces: Iterable[Piece]) -> str:
    """JSON Lines: the version, and then each cut of one recording."""
    lines: list[dict[str, object]] = [{"format_version": _VERSION}]
    for piece in pieces:
        cut = as_cut(piece)
        lines.append({"split": piece.utterance.split} | {name: getattr(cut, name) for name in _FIELDS})
    return "".join(json.dumps(line) + "\n" for line in lines)


def parse_description(lines: Iterator[bytes], address: str) -> Described:
    """Raises `ValueError` for damage."""
    try:
        if parse_json(next(lines, b""))["format_version"] > _VERSION:
            raise UserError(f"{file_of(address)} comes from a newer Earful. Upgrade it.")
        described = []
        for fields in map(parse_json, lines):
            split, fields["transcript"] = fields.pop("split"), Transcribed(fields["transcript"])
            described.append((split, Cut(path=address, **fields)))
        return described
    except (LookupError, TypeError, AttributeError) as error:
        raise ValueError("the description of its cuts cannot be read") from error


def packed_corpus(source: Corpus) -> str | None:
    """The corpus whose packs a source names, if it does. Its folder may have a name such as `data`."""
    folders = {shard.path.parent for shard in source.shards}
    if len(folders) == 1 and all(is_pack(str(shard.path)) for shard in source.shards):
        return next((folder.name for folder in folders if folder.parent.name == PACKS), None)
    return None


def in_manifests(is_described: Mapping[Path, bool], manifest_dir: Path) -> dict[Path, Described]:
    """The cuts of those packs that manifests know better than the packs do.

    Where a pack was written, the manifests also tell a stale one, which gets no cuts. Elsewhere, those in
    `manifest_dir` speak for packs without descriptions, as of compressed shards or of commit 7a55758.
    """
    folders = defaultdict(list)
    found: dict[Path, Described] = {}
    for path in is_described:
        folders[path.parent].append(path)
    for folder, packs in folders.items():
        with suppress(UserError):  # With a damaged manifest, the packs speak for themselves.
            own = [Ledger.of(folder.parents[1], folder.name)] if folder.parent.name == PACKS else []
            if cuts := _cuts_in_packs(own, folder):
                found |= {path: cuts.get(path, []) for path in packs}
            elif bare := [path for path in packs if not is_described[path]]:
                cuts = _cuts_in_packs(Ledger.all_in(manifest_dir), folder)
                found |= {path: cuts[path] for path in bare if path in cuts}
    return found


def _cuts_in_packs(ledgers: Iterable[Ledger], folder: Path) -> dict[Path, Described]:
    """As if the packs lay in `folder`."""
    cuts = defaultdict(list)
    for ledger in ledgers:
        for name in ledger.all_manifests:
            if (split := split_of(name)) in SUBSET_HOURS:
                continue
            for cut in read_manifest_cuts(ledger.path.with_name(name)):
                if is_pack(file_of(cut.path)):
                    address = f"{folder}/{cut.path.rpartition('/')[2]}"
                    cuts[Path(file_of(address))].append((split, cut._replace(path=address)))
    return dict(cuts)


def once_each(pieces: list[Piece]) -> list[Piece]:
    """Away from their manifests, stale packs cannot be told from the others. The latest has the last word."""
    written = cache(lambda pack: (stamp(pack) or (0, 0))[1])
    latest: dict[object, tuple[int, Piece]] = {}
    for place, piece in enumerate(pieces):
        key: object = place
        time = 0
        if is_pack(pack := file_of(piece.utterance.path)):
            channel = piece.utterance.channel if piece.facts.channels > 1 else 0
            key = piece.utterance.split, piece.id, piece.facts.checksum, channel, piece.start, piece.samples
            time = written(pack)
        if key not in latest or time > latest[key][0]:
            latest[key] = time, piece
    return [piece for _, piece in latest.values()]
