"""Which files are shards, and of which corpus and split."""

import glob
import logging
import os
import re
from collections.abc import Iterable
from pathlib import Path

from earful.errors import UserError, some_of
from earful.prepare.corpus import Corpus, Shard, is_plain_split, slug, split_named

logger = logging.getLogger(__name__)

SHARD_SUFFIXES = (".tar", ".parquet", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
SHAR_SUFFIXES = (".jsonl.gz", ".jsonl")
_SHAR = re.compile(r"(\w+)(\.\d+)?\.(tar|jsonl|jsonl\.gz)")
_NUMBER = re.compile(r"[\W_]*\d+([\W_]of[\W_]\d+(-[0-9a-f]+)?)?$|(?<!\d)0\d+")
_RANGE = re.compile(r"\{(\d+)\.\.(\d+)\}")
_MOST_IN_A_RANGE = 1_000_000


def expand(source: str) -> list[str]:
    """What a pattern stands for, as in a shell: train-*.tar, or train-{000..099}.tar."""
    if os.path.lexists(source):
        return [source]
    if numbers := _RANGE.search(source):
        first, last = int(numbers[1]), int(numbers[2])
        if not 0 <= last - first < _MOST_IN_A_RANGE:
            raise UserError(f"{numbers[0]} must count up, and to at most {_MOST_IN_A_RANGE:,} shards.")
        names = (source.replace(numbers[0], f"{n:0{len(numbers[1])}}", 1) for n in range(first, last + 1))
        return [path for name in names for path in expand(name)]
    return sorted(glob.glob(source, recursive=True)) or [source]  # noqa: PTH207  It may be absolute.


def shar_cuts(path: Path) -> Path | None:
    """The manifest of the Shar shard that this file belongs to. That may be missing."""
    if not (parts := _SHAR.fullmatch(path.name)):
        return None
    plain, packed = (path.with_name(f"cuts{parts[2] or ''}.jsonl{end}") for end in ("", ".gz"))
    cuts = plain if plain.exists() else packed
    if parts[3] == "tar":
        return cuts if cuts.exists() or (parts[1] == "recording" and parts[2]) else None
    return cuts if next(path.parent.glob("recording.*tar"), None) else None


def as_shard(path: Path) -> Path | None:
    if cuts := shar_cuts(path):
        return path.with_name(f"recording{cuts.name.removeprefix('cuts').partition('.jsonl')[0]}.tar")
    return path if path.name.lower().endswith(SHARD_SUFFIXES) else None


def one_shard(path: Path) -> Corpus:
    above = path.parent.parent  # As in test/english/0000.tar.
    split = _split_of(path, above if is_plain_split(above.name) else path.parent)
    return Corpus(_corpus_name(path.parent), shards=[Shard(path, split)])


def folder_of_shards(root: Path, paths: Iterable[Path]) -> Corpus:
    splits = {path: _split_of(path, root) for path in paths}
    unnamed = [str(path.relative_to(root)) for path, split in splits.items() if not split]
    if unnamed and any(split.startswith("train") for split in splits.values()):
        logger.warning(
            f"These shards in {root} belong to no split, and are left out: {some_of(unnamed)}. To train on "
            "them, name them as further sources."
        )
        splits = {path: split for path, split in splits.items() if split}
    return Corpus(_corpus_name(root), shards=[Shard(path, split) for path, split in splits.items()])


def _split_of(path: Path, root: Path) -> str:
    """By its name without its number, or else by the nearest folder up to `root`. It may be empty."""
    suffix = next(suffix for suffix in SHARD_SUFFIXES if path.name.lower().endswith(suffix))
    names = [_NUMBER.sub("", path.name[: -len(suffix)]), *path.relative_to(root.parent).parts[-2::-1]]
    return next(filter(None, map(split_named, names)), "")


def _corpus_name(folder: Path) -> str:
    """As in german/data/train/0000.parquet."""
    folder = folder.parent if split_named(folder.name) else folder
    return slug((folder.parent if folder.name in ("data", "shards") else folder).name) or "audio"
