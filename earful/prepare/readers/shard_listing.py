"""From a corpus's shards to its utterances, with what lists and folders say about them."""

import logging
import re
import tarfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import astuple, dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import TypeVar

from earful.audio.members import ParquetCell, file_of, member_at
from earful.data.manifest import Cut
from earful.errors import UserError, some_of
from earful.io import atomic
from earful.io.identity import digest_of, file_digest, stamp
from earful.prepare.copies import is_pack
from earful.prepare.corpus import NO_AUDIO, Corpus, Shard, Utterance, finalize_splits, take_unlisted
from earful.prepare.journal import Done, do_once
from earful.prepare.packing import add_sample, cuts_by_manifests, pack_name, suffix_of, writing_pack
from earful.prepare.readers.files import FileIndex
from earful.prepare.readers.layout import splits_of_listed
from earful.prepare.readers.lhotse_manifests import utterance_of
from earful.prepare.readers.parquet import LARGEST_GROUP, ParquetShard
from earful.prepare.readers.shards import shar_cuts
from earful.prepare.readers.tars import (
    DAMAGED,
    CheckedHeader,
    is_compressed,
    list_shar,
    list_webdataset,
    rejecting_damage,
)
from earful.prepare.splits import LEFT_OUT, SKIP, UNNAMED, SplitRule, kind_of, strictest, with_folder
from earful.runtime.pool import WorkerPool
from earful.text.files import TextReader

logger = logging.getLogger(__name__)

Item = TypeVar("Item")

_VERSION = 2
_EMPTY = "it is a shard without audio"
_REMEDY = "--pack 1 copies the audio into tars that are quick to read"

_SEGMENT_NUMBER = re.compile(r"-sub\d+(?=\.\w+$)")  # NeMo adds it where a member has several rows.


@dataclass
class Listing:
    """What the shards hold besides their utterances."""

    restored: list[Utterance] = field(default_factory=list)  # From packs. These were settled when packed.
    checksums: dict[str, str] = field(default_factory=dict)  # Of their originals, by address.
    unpacked: dict[str, str] = field(default_factory=dict)  # Compressed shards, by the packs made of them.


def list_shards(
    corpus: Corpus, packs: Path | None, encoding: str, journal: Path, pool: WorkerPool
) -> Listing:
    """Into `corpus`. Shards that can only be read from their start are refused, or copied into `packs`."""
    listing = Listing()
    if not corpus.shards:
        return listing
    jobs = {
        digest_of(
            [_VERSION, shard, packs, encoding, stamp(shard.path), stamp(shar_cuts(shard.path) or shard.path)]
        ): shard
        for shard in corpus.shards
    }
    results = do_once("Listing", partial(_list, packs, encoding), jobs, journal, pool)
    is_described = {
        shard.path: bool(described)
        for shard, (_, _, described, _) in zip(jobs.values(), results, strict=True)
        if is_pack(str(shard.path))
    }
    in_manifests = cuts_by_manifests(is_described, journal.parent)
    if stale := [path.name for path, cuts in in_manifests.items() if not cuts]:
        logger.info("These packs are stale, as their manifests do not name them: %s.", some_of(stale))
    for shard, (rows, rejected, described, pack) in zip(jobs.values(), results, strict=True):
        cuts = [(split, Cut(*cut)) for split, cut in described]
        if shard.path in in_manifests:
            rows, cuts = [], in_manifests[shard.path]
            rejected = rejected if cuts else {}
        for row in rows:
            row[5] = row[5] and tuple(row[5])  # JSON makes a list of the span.
            corpus.utterances.append(Utterance(*row))
        corpus.rejected |= rejected
        listing.restored += [utterance_of(cut, cut.path, split) for split, cut in cuts]
        listing.checksums |= {cut.path: cut.checksum for _, cut in cuts}
        if pack:
            listing.unpacked[pack] = str(shard.path)
    _warn(corpus, bool(packs))
    return listing


def _warn(corpus: Corpus, packing: bool) -> None:
    if damaged := [path for path, reason in corpus.rejected.items() if reason.startswith(DAMAGED)]:
        logger.warning("These shards are damaged, and only what can be read is kept: %s.", some_of(damaged))
    if not packing and any(isinstance(member_at(each.path), ParquetCell) for each in corpus.utterances):
        logger.warning(
            f"The Parquet files of {corpus.name} are compressed, so each clip costs a whole row group to "
            f"read. If training waits for data, {_REMEDY}."
        )


def _list(packs: Path | None, encoding: str, shard: Shard) -> Done:
    (path, split), found = shard, Corpus("")
    is_parquet, pack, described = path.suffix.lower() == ".parquet", None, []
    with rejecting_damage(path, found.rejected):
        if is_parquet:
            with path.open("rb") as file:
                parquet = ParquetShard(path, file)
                if not parquet.has_audio:
                    found.rejected[str(path)] = f"{_EMPTY} (no column has a field named bytes)"
                elif (size := parquet.largest_group) > LARGEST_GROUP:
                    pack = _pack_for(shard, packs, f"has compressed row groups of {size / 1e6:,.0f} MB")
                else:
                    found.utterances += parquet.utterances(split)
        elif is_compressed(path):
            pack = _pack_for(shard, packs, "is a compressed tar")
    if pack:  # A failure to write it is no damage of the shard's.
        (_copy_parquet if is_parquet else _decompress)(path, pack, found.rejected)
    if pack or not (is_parquet or found.rejected):
        if cuts := shar_cuts(path):
            list_shar(pack or path, cuts, split, found)
        else:
            described = list_webdataset(pack or path, split, found, TextReader(encoding))
    if pack and (damage := found.rejected.pop(str(pack), None)):
        found.rejected.setdefault(str(path), damage)
    if not (found.utterances or described or found.rejected):
        found.rejected[str(path)] = _EMPTY
    lasting = not any(reason.startswith(DAMAGED) for reason in found.rejected.values())
    rows = [list(astuple(each)) for each in found.utterances]
    written = str(pack) if pack else None
    return Done([rows, dict(sorted(found.rejected.items())), described, written], written, lasting)


def _pack_for(shard: Shard, packs: Path | None, fault: str) -> Path:
    if packs is None:
        raise UserError(f"{shard.path} {fault}, so no clip in it can be read by itself. {_REMEDY}.")
    return packs / pack_name(shard.split or "train", [str(shard.path), file_digest(shard.path)])


def _until_damage(items: Iterable[Item], path: Path, rejected: dict[str, str]) -> Iterator[Item]:
    with rejecting_damage(path, rejected):
        yield from items


def _copy_parquet(path: Path, pack: Path, rejected: dict[str, str]) -> None:
    with path.open("rb") as file, writing_pack(pack) as tar:
        for audio, sidecar in _until_damage(ParquetShard(path, file).samples(), path, rejected):
            add_sample(tar, audio, suffix_of(audio) or "m4a", sidecar)  # The audit goes by the content.


def _decompress(path: Path, pack: Path, rejected: dict[str, str]) -> None:
    def blocks() -> Iterator[bytes]:
        with tarfile.open(path, tarinfo=CheckedHeader) as tar:
            assert tar.fileobj
            tar.fileobj.seek(0)
            yield from iter(partial(tar.fileobj.read, 2**16), b"")

    pack.parent.mkdir(parents=True, exist_ok=True)
    with atomic.replacing(pack) as scratch, scratch.open("wb") as plain:
        plain.writelines(_until_damage(blocks(), path, rejected))


def describe_members(corpus: Corpus, unpacked: Mapping[str, str]) -> None:
    """`unpacked` has the compressed shards, by the packs that were made of them."""
    if not corpus.shards:
        return
    rule = corpus.rule or SplitRule()
    clips = [row for row in corpus.utterances if row.member]
    by_folder = splits_of_listed({_as_path(row) for row in clips}, None, rule)
    by_shard = {str(shard.path): shard.split for shard in corpus.shards}
    described, of_cell = _described(corpus, clips), cache(rule.of_cell)
    lists_choose = any(row.split.startswith("train") for row in corpus.members)
    utterances = []
    for row in corpus.utterances:
        shard = unpacked.get(file := file_of(row.path), file)
        if not row.language and shard in corpus.languages:
            row = replace(row, language=corpus.languages[shard])
        if not row.member:
            utterances.append(row)
            continue
        split = strictest(
            by_shard.get(shard, row.split), of_cell(row.stated_split) if row.stated_split else ""
        )
        row = replace(row, split=with_folder(split, by_folder.get(_as_path(row), "")))
        if row.member in described:
            utterances += [_with_listed(row, listed) for listed in described[row.member]]
        elif corpus.only_members or (lists_choose and not row.split):
            corpus.unlisted.append(row)
        else:
            utterances.append(row)
    shards, corpus.utterances, corpus.shards = corpus.shards, utterances, []
    take_unlisted([corpus], rule)
    finalize_splits(corpus, f"the shards of {corpus.name}")
    corpus.shards = shards
    rule.unlisted_corpora.discard(corpus.name)
    rule.refuse_unused_answers()


def _as_path(clip: Utterance) -> str:
    return "/" + clip.member.replace("\\", "/").removeprefix("./").lstrip("/")


def _described(corpus: Corpus, clips: list[Utterance]) -> dict[str, list[Utterance]]:
    """By a member's name, the rows of the lists beside the shards."""
    found = defaultdict(list)
    index = FileIndex(row.member for row in clips) if corpus.members else FileIndex([])
    for row in corpus.members:
        members = index.matches(row.path) or index.matches(_SEGMENT_NUMBER.sub("", row.path))
        if len(members) > 1:
            raise UserError(
                f"A list beside the shards of {corpus.name} names {row.path.rpartition('/')[2]}, and "
                f"{len(members)} of their clips have that name. Prepare each folder of shards by itself."
            )
        if members:
            found[members[0]].append(row)
        elif kind_of(row.split) not in (SKIP, LEFT_OUT, UNNAMED):
            corpus.rejected[row.path] = NO_AUDIO
    return found


def _with_listed(clip: Utterance, listed: Utterance) -> Utterance:
    return replace(
        clip,
        id=listed.id if listed.span or listed.channel != clip.channel else clip.id,
        split=strictest(clip.split, listed.split),
        speaker=listed.speaker or clip.speaker,
        text=clip.text if listed.text is None else listed.text,
        span=listed.span,
        channel=listed.channel,
        recording=clip.id,
        in_samples=listed.in_samples,
        language=listed.language or clip.language,
    )
