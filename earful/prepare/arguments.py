"""From the arguments of `earful prepare` to corpora, before any audio is read."""

import logging
from collections.abc import Sequence
from pathlib import Path

from earful.errors import UserError, some_of
from earful.prepare.config import PrepareConfig
from earful.prepare.copies import is_copy
from earful.prepare.corpus import Corpus, Reading
from earful.prepare.download import DEFAULT_MIRROR, DOWNLOADS, download_corpus
from earful.prepare.librispeech import read_librispeech
from earful.prepare.moves import NAMED, origin_of
from earful.prepare.sample import unpack_sample
from earful.prepare.settling import ask_about, doubts_among, settle, take_unlisted
from earful.prepare.sources import read_source, splits_of_sources
from earful.prepare.splits import SplitRule
from earful.prepare.summary import by_reason
from earful.text.files import TextReader

logger = logging.getLogger(__name__)


def read_sources(sources: Sequence[str], config: PrepareConfig) -> dict[str, dict[str, Corpus]]:
    """By the name of each corpus, its parts by their origin."""
    if DOWNLOADS.keys().isdisjoint(sources):
        config.refuse(["mirror"], "a corpus to download")
    if set(NAMED).isdisjoint(sources):
        config.refuse(["download_dir"], "a corpus to download")
    reading = Reading(TextReader(config.encoding), config.audio_root, SplitRule(config.split))
    rule, by_name = reading.splits, dict[str, dict[str, Corpus]]()
    paths = {source: _path_of(source) for source in sources if source not in NAMED}
    splits = splits_of_sources(paths.values(), rule)
    read = {
        source: _read_path(source, paths[source], splits[paths[source]], config, reading)
        if source in paths
        else _read_named(source, config, reading)
        for source in dict.fromkeys(sources)
    }
    corpora = list(read.values())
    take_unlisted(corpora, rule)
    _refuse_doubts(read)
    for source, corpus in read.items():
        corpus.rule = rule
        settle(corpus, source)
        if corpus.utterances or corpus.shards:
            by_name.setdefault(corpus.name, {})[origin_of(source)] = corpus
        if corpus.shards:
            rule.unlisted_corpora.add(corpus.name)
    if not by_name:
        raise UserError(f"All the audio of {some_of(sources)} is left out. Check --split.")
    rule.refuse_idle()
    if not reading.text.files_read and not any(corpus.shards for corpus in corpora):
        config.refuse(["encoding"], "a list or a transcript to read")
    if not any(corpus.has_lists for corpus in corpora):
        config.refuse(["audio_root"], "a list that names the audio")
    return by_name


def _refuse_doubts(read: dict[str, Corpus]) -> None:
    """Of all sources in one message."""
    doubts = {source: doubts_among(corpus.splits) for source, corpus in read.items()}
    ask_about(set().union(*doubts.values()), some_of([source for source in read if doubts[source]]))


def _read_named(source: str, config: PrepareConfig, reading: Reading) -> Corpus:
    store = (config.download_dir or config.manifest_dir / "download").resolve()
    if source == "sample":
        logger.info("The sample is synthetic speech: it shows that the recipe runs, not what it is worth.")
        return read_librispeech("sample", unpack_sample(store), reading.text)
    splits = download_corpus(source, store, config.mirror or DEFAULT_MIRROR)
    return read_librispeech("librispeech", splits, reading.text)


def _path_of(source: str) -> Path:
    path = Path(source)
    if not (path.is_dir() or path.is_file()):
        raise UserError(
            f"{source} does not exist. Give a folder, a list, shards, or one of: {', '.join(NAMED)}."
        )
    # A list that is a link, as in the hub's cache, still names audio beside the link.
    return path.resolve() if path.is_dir() else path.parent.resolve() / path.name


def _read_path(source: str, path: Path, beside: str, config: PrepareConfig, reading: Reading) -> Corpus:
    root = config.manifest_dir.resolve()
    holds_root = root.is_relative_to(path)
    corpus = read_source(path, reading, lambda file: holds_root and is_copy(file, root), beside)
    if path.is_dir():  # The manifests may be inside it.
        corpus.utterances = [each for each in corpus.utterances if not is_copy(each.path, root)]
    if not corpus.utterances and not corpus.shards:
        raise UserError(
            f"{source} holds or names no audio file. Check it.{by_reason(list(corpus.rejected.items()))}"
        )
    command = next(
        (each.path for each in corpus.utterances + corpus.unlisted if each.path.endswith("|")), None
    )
    if command and not config.allow_commands:
        raise UserError(
            f"{source} gets audio from shell commands, as in: {command.partition(' && ')[2][:200]} "
            "If you trust them, give --allow-commands 1."
        )
    return corpus
