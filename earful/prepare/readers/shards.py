"""Which files are shards, and of which corpus and split."""

import glob
import os
import re
import tarfile
from collections import defaultdict
from collections.abc import Collection
from functools import lru_cache
from itertools import islice, starmap, takewhile
from pathlib import Path

from earful.audio.names import AUDIO_SUFFIXES
from earful.data.split_rule import (
    UNNAMED,
    SplitRule,
    has_plain_word,
    is_for_pretraining,
    is_held_out,
    is_plain_split,
    is_split,
    split_named,
    strictest,
)
from earful.errors import UserError
from earful.io.identity import stamp
from earful.prepare.copies import is_pack
from earful.prepare.corpus import Corpus, Shard, slug
from earful.prepare.readers.files import FileIndex
from earful.prepare.readers.layout import folder_of, languages_among, places_of, split_above
from earful.prepare.readers.parquet import is_list
from earful.prepare.readers.tars import CheckedHeader, rejecting_damage

SHARD_SUFFIXES = (".tar", ".parquet", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
SHAR_SUFFIXES = (".jsonl.gz", ".jsonl")
_SHAR = re.compile(r"(\w+)(\.\d+)?\.(tar|jsonl|jsonl\.gz)")
_NUMBER = re.compile(r"[\W_]*\d+([\W_]of[\W_]\d+(-[0-9a-f]+)?)?$|(?<!\d)0\d+")
_RANGE = re.compile(r"\{(\d+)\.\.(\d+)\}")
_MOST_IN_A_RANGE = 1_000_000
_MEMBERS_LOOKED_AT = 1000


def expand_pattern(source: str) -> list[str]:
    """What a pattern stands for, as in a shell: train-*.tar, or train-{000..099}.tar."""
    if os.path.lexists(source):
        return [source]
    if numbers := _RANGE.search(source):
        first, last = int(numbers[1]), int(numbers[2])
        if not 0 <= last - first < _MOST_IN_A_RANGE:
            raise UserError(f"{numbers[0]} must count up, and to at most {_MOST_IN_A_RANGE:,} shards.")
        names = (source.replace(numbers[0], f"{n:0{len(numbers[1])}}", 1) for n in range(first, last + 1))
        return [path for name in names for path in expand_pattern(name)]
    return sorted(glob.glob(source, recursive=True)) or [source]  # noqa: PTH207  It may be absolute.


def shar_cuts(path: Path) -> Path | None:
    """The manifest of the Shar shard that this file belongs to. That may be missing."""
    parts = _SHAR.fullmatch(path.name)
    if not parts:
        return None
    number = parts[2] or ""
    plain, packed = (path.with_name(f"cuts{number}.jsonl{end}") for end in ("", ".gz"))
    cuts = plain if plain.exists() else packed
    if parts[3] == "tar":
        return cuts if cuts.exists() or (parts[1] == "recording" and number) else None
    if path.with_name(f"recording{number}.tar").exists():
        return cuts
    return cuts if number and _has_recordings(path.parent, stamp(path.parent)) else None


@lru_cache(maxsize=64)
def _has_recordings(folder: Path, state: object) -> bool:
    return any(folder.glob("recording.*tar"))


def as_shard(path: Path) -> Path | None:
    if not path.name.lower().endswith((*SHARD_SUFFIXES, *SHAR_SUFFIXES)):
        return None
    if cuts := shar_cuts(path):
        return path.with_name(f"recording{cuts.name.removeprefix('cuts').partition('.jsonl')[0]}.tar")
    return path if path.name.lower().endswith(SHARD_SUFFIXES) and not is_list(path) else None


def bare_name(path: Path) -> str:
    """A shard's name without its number and its suffix."""
    suffix = next(suffix for suffix in SHARD_SUFFIXES if path.name.lower().endswith(suffix))
    stem = path.name[: -len(suffix)]
    return _NUMBER.sub("", stem) or stem


def one_shard(path: Path, rule: SplitRule) -> Corpus:
    """Of the folders above it, the nearest and those like split=dev count."""
    if _is_pack(path):
        return Corpus(name_of_shard_folder(path.parent), shards=[_pack(path)])
    keyed = list(takewhile(lambda folder: "=" in folder.name, path.parents))
    home = path.parents[len(keyed)]
    nearest = [home, home.parent] if is_plain_split(home.parent.name) else [home]  # As in test/english/0.tar.
    own = [rule.of(each.name, each, expected=True) for each in keyed]
    split = strictest(rule.of(bare_name(path), path, expected=True), *own, split_above(path, rule))
    split = split or strictest(*(rule.of(each.name, each, expected=True) for each in nearest))
    corpus = Corpus(name_of_shard_folder(home), shards=[Shard(path, split)])
    for language in languages_among([folder.name for folder in keyed], hold_audio=False).values():
        corpus.languages[str(path)] = language
    return corpus


def _is_pack(path: Path) -> bool:
    return is_pack(str(path)) and is_split(path.name)


def _pack(path: Path) -> Shard:
    """Its split was settled when it was written."""
    return Shard(path, path.name.rpartition("-")[0])


def read_shards(root: Path, paths: Collection[Path], rule: SplitRule) -> Corpus:
    """Their splits go by their names and by the folders below `root`."""
    packs = [_pack(path) for path in paths if _is_pack(path)]
    paths = [path for path in paths if not _is_pack(path)]
    folders = {path: folder_of(str(path), root) for path in paths}
    places = places_of(root, set(folders.values()), rule, of_shards=True)
    beside = defaultdict(set)
    for path in paths:
        beside[path.parent].add(bare_name(path))
    names = {folder: rule.among(names, folder, of_files=True) for folder, names in beside.items()}
    splits = {
        path: strictest(
            rule.answered(names[path.parent][bare_name(path)], bare_name(path), path),
            places[folders[path]].split,
        )
        for path in paths
    }
    if any(split.startswith("train") for split in splits.values()):
        for path in paths:
            name = folders[path][0] if folders[path] else bare_name(path)
            is_settled = splits[path] or rule.answer(bare_name(path), path)
            if not is_settled and not is_for_pretraining(f"{name}_{path.stem}"):
                splits[path] = rule.answered(UNNAMED + name, name, path)
    languages = {str(path): places[folders[path]].language or "" for path in paths}
    return Corpus(
        name_of_shard_folder(root), shards=[*starmap(Shard, splits.items()), *packs], languages=languages
    )


def name_of_shard_folder(folder: Path) -> str:
    """Of a folder of shards, as in german/data/train/0000.parquet."""
    is_named = has_plain_word(folder.name) or is_held_out(split_named(folder.name))
    folder = folder.parent if is_named else folder
    return slug((folder.parent if folder.name in ("data", "shards") else folder).name) or "audio"


def is_archive(path: Path, audio: FileIndex) -> bool:
    """Whether a tar among this `audio` has been unpacked there, or holds no audio."""
    if path.suffix.lower() == ".parquet" or shar_cuts(path):
        return False
    with rejecting_damage(path, {}), tarfile.open(path, tarinfo=CheckedHeader) as tar:
        for member in islice(tar, _MEMBERS_LOOKED_AT):
            name = member.name.rpartition("/")[2]
            if name.lower().endswith(AUDIO_SUFFIXES) and not name.startswith("."):
                return any(Path(file).stat().st_size == member.size for file in audio.matches(name))
        return True
    return False  # One that is damaged is rejected by name, as a shard.
