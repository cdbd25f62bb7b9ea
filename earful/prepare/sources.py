"""Telling what kind of corpus a path holds."""

import logging
from collections.abc import Callable, Iterable
from pathlib import Path

from earful.errors import UserError, some_of
from earful.prepare.corpus import Corpus, is_plain_split, name_and_split, slug, split_named
from earful.prepare.folder import read_folder
from earful.prepare.kaldi import read_kaldi
from earful.prepare.lhotse_cuts import kind_of_manifest, read_lhotse
from earful.prepare.librispeech import find_splits, read_librispeech
from earful.prepare.lists import read_list
from earful.prepare.locator import AUDIO_SUFFIXES
from earful.prepare.shards.names import as_shard, one_shard
from earful.text.files import TextReader

logger = logging.getLogger(__name__)

_LIST_SUFFIXES = (".tsv", ".csv", ".jsonl", ".json")


def read_source(
    source: Path, reader: TextReader, audio_root: Path | None, is_ours: Callable[[str], bool]
) -> Corpus:
    if source.name == "wav.scp" or (source / "wav.scp").is_file():
        return read_kaldi(source if source.is_dir() else source.parent, reader, audio_root)
    if source.name.lower().endswith(AUDIO_SUFFIXES) and not source.is_dir():
        raise UserError(f"{source} is one audio file. Name its folder, or a list of files.")
    if not source.is_dir():
        if shard := as_shard(source):
            return one_shard(shard)
        if kind := kind_of_manifest(source):
            return read_lhotse(source, kind, audio_root)
        return read_list(source, reader, audio_root)
    if splits := find_splits(source):
        return read_librispeech("librispeech", splits, reader)
    entries = sorted(path for path in source.iterdir() if not path.name.startswith("."))
    lists = [path for path in entries if path.name.lower().removesuffix(".gz").endswith(_LIST_SUFFIXES)]
    lists = [path for path in lists if not as_shard(path)]
    folders = [path for path in entries if path.is_dir() and (path / "wav.scp").is_file()]
    # Kaldi, Common Voice and fairseq lay out their splits like this.
    parts = [path for path in folders if split_named(path.name)] or [
        path for path in lists if is_plain_split(path.name.partition(".")[0])
    ]
    if not any(name_and_split(path)[1].startswith("train") for path in parts):
        parts = []
    if not parts and not any(path.is_dir() or path.name.lower().endswith(AUDIO_SUFFIXES) for path in entries):
        parts = [path for path in lists if kind_of_manifest(path) == "recordings"]
        lists = [path for path in lists if not parts or kind_of_manifest(path) != "supervisions"]
    how = (
        f"through {some_of([path.name for path in parts], 10)}" if parts else "as a folder of audio or shards"
    )
    unread = [
        path.name
        for path in folders + lists
        if path not in parts and (parts or path.stem.lower() != "metadata")
    ]
    if unread:
        logger.warning("%s is read %s. To read %s instead, name that.", source, how, some_of(unread))
    elif parts:
        logger.info("%s is read %s.", source, how)
    if parts:
        return join(slug(source.name), (read_source(path, reader, audio_root, is_ours) for path in parts))
    return read_folder(source, reader, audio_root, is_ours)


def join(name: str, parts: Iterable[Corpus]) -> Corpus:
    corpus = Corpus(name or "audio")
    for part in parts:
        corpus.utterances += part.utterances
        corpus.shards += part.shards
        corpus.rejected |= part.rejected
        corpus.has_lists |= part.has_lists
    return corpus
