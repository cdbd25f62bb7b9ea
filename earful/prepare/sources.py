"""Telling what kind of corpus a path holds, and what its own name says about its split."""

from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path

from earful.audio.members import file_of
from earful.audio.suffixes import AUDIO_SUFFIXES
from earful.errors import UserError
from earful.prepare.copies import is_copy
from earful.prepare.corpus import Corpus, Reading, join, slug
from earful.prepare.folder import read_folder
from earful.prepare.layout import split_above, splits_of_listed
from earful.prepare.parts import corpus_name, name_for_split, read_parts, with_splits
from earful.prepare.shards import names
from earful.prepare.split_names import is_certain, is_plain_split
from earful.prepare.splits import STRAY, SplitRule, divides, is_held_out, is_split, kind_of, marked, strongest


def splits_of_sources(sources: Collection[Path], rule: SplitRule) -> dict[Path, str]:
    """What each name means beside those of the other sources from its folder."""
    own, beside = {source: _name_of(source) for source in sources}, defaultdict(set)
    for source, name in own.items():
        beside[source.parent].add(name)
    splits = {folder: rule.among(group, folder) for folder, group in beside.items()}
    return {source: splits[source.parent][name] for source, name in own.items()}


def _name_of(source: Path) -> str:
    if source.is_dir():
        return source.name
    return names.bare_name(shard) if (shard := names.as_shard(source)) else name_for_split(source)


def read_source(source: Path, reading: Reading, is_ours: Callable[[str], bool], beside: str) -> Corpus:
    """`beside` is its split by `splits_of_sources`."""
    corpus = _read_kind(source, reading, is_ours, expected=is_split(beside))
    if kind_of(beside) == STRAY and not any(corpus.splits):
        _add_split(corpus, reading.splits.answered(beside, _name_of(source), source))
    return corpus


def _read_kind(source: Path, reading: Reading, is_ours: Callable[[str], bool], expected: bool) -> Corpus:
    if source.name == "wav.scp":
        return _read_listed(source.parent, reading)
    if (source / "wav.scp").is_file() and not any(source.glob("[!.]*/wav.scp")):
        return _read_listed(source, reading)
    if source.is_dir():
        return _named_by_folder(read_folder(source, reading, is_ours), source, reading, expected)
    if source.name.lower().endswith(AUDIO_SUFFIXES):
        raise UserError(f"{source} is one audio file. Name its folder, or a list of files.")
    if shard := names.as_shard(source):
        return names.one_shard(shard, reading.splits)
    return _read_listed(source, reading)


def _read_listed(source: Path, reading: Reading) -> Corpus:
    rule, parts = reading.splits, []
    for part in read_parts(source, reading):
        split = strongest(rule.of(part.name, part.path, expected=True), split_above(source, rule))
        # The folder of our copies is named after their corpus, and says nothing of their splits.
        files = {row.path for row in part.corpus.utterances if not is_copy(row.path, source.parent)}
        by_folder = splits_of_listed(files, source.parent, rule)
        parts.append(with_splits(part._replace(split=split), by_folder))
    corpus = join(corpus_name(parts[0].path), (part.corpus for part in parts))
    if not any(row.path.endswith("|") or Path(file_of(row.path)).is_file() for row in corpus.utterances):
        tars = sorted(filter(None, map(names.as_shard, source.parent.glob("[!.]*.tar*"))))
        if tars and corpus.utterances:  # The list names their members.
            sharded = names.read_shards(source.parent, tars, rule)
            return replace(sharded, members=corpus.utterances, rejected=corpus.rejected, only_members=True)
    return corpus


def _named_by_folder(corpus: Corpus, folder: Path, reading: Reading, expected: bool) -> Corpus:
    rule, name = reading.splits, folder.name
    is_tree, is_sharded = corpus.name == "librispeech", bool(corpus.shards) and not corpus.utterances
    inner = corpus.splits | {row.split for row in corpus.members}
    own = marked(name, expected or is_plain_split(name) or is_tree or is_sharded)
    if is_tree and is_split(own) and name.startswith(kind_of(own)):
        own = name
    elif own.startswith("train") and not (is_plain_split(name) or is_tree or is_sharded):
        own = ""  # The folder's name is that of its corpus.
    if divides(inner) or (not is_certain(name) and any(map(is_split, inner))):
        own = ""
    if not (is_tree or is_sharded) and (is_plain_split(name) or is_held_out(own)):
        corpus.name = slug(folder.parent.name) or "audio"
    own = rule.answered(own, name, folder)
    _add_split(corpus, own or ("" if divides(inner) else split_above(folder, rule)))
    return corpus


def _add_split(corpus: Corpus, split: str) -> None:
    if split:
        for rows in (corpus.utterances, corpus.unlisted):
            rows[:] = [replace(row, split=strongest(row.split, split)) for row in rows]
        corpus.shards = [shard._replace(split=strongest(shard.split, split)) for shard in corpus.shards]
