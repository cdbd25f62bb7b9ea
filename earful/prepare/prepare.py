"""`earful prepare`: read the sources, check their audio, write their manifests."""

import codecs
import logging
import os
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain, product
from pathlib import Path

from earful.audio.members import file_of
from earful.config import Settings, setting
from earful.data.manifest import READERS_LOCK, Cut, find_manifests, read_manifest_cuts
from earful.disk import locks
from earful.disk.identity import digest_of
from earful.errors import PASSING_ERRORS, UserError
from earful.prepare.auditor import Auditor, Finding
from earful.prepare.copies import COPIES, PACKS, is_copy, refuse_losing_packs, sweep
from earful.prepare.corpus import NO_AUDIO, Corpus
from earful.prepare.download import DEFAULT_MIRROR, DOWNLOADS, download_corpus
from earful.prepare.ledger import SEPARATOR, Ledger, in_brief
from earful.prepare.librispeech import read_librispeech
from earful.prepare.manifests import finetuning_subsets, write_manifests
from earful.prepare.moves import NAMED, former_name, origin_of, require_same
from earful.prepare.naming import by_split, pieces_of
from earful.prepare.sample import unpack_sample
from earful.prepare.shards.listing import list_shards
from earful.prepare.shards.names import expand
from earful.prepare.shards.packing import pack
from earful.prepare.sources import join, read_source
from earful.prepare.summary import (
    by_reason,
    describe_notes,
    describe_split,
    describe_text,
    rejections,
    repairs,
    review_folder,
)
from earful.runtime.crew import Crew
from earful.runtime.launch import launch
from earful.runtime.world import Place
from earful.runtime.world import join as join_world
from earful.text.files import TextReader

logger = logging.getLogger(__name__)

_MOST_THREADS = 16
# Reasons for a rejection that lie with the disk. The last is libsndfile's word for them.
_PASSING = re.compile(
    "|".join([*map(os.strerror, PASSING_ERRORS), "permission denied", "system error"]), re.I
)


@dataclass(frozen=True)
class PrepareConfig(Settings):
    """Preparing"""

    manifest_dir: Path = setting(Path("data/manifests"), "where the manifests go")
    audio_root: Path | None = setting(None, "where a list's relative paths start; none: found near the list")
    encoding: str | None = setting(None, "of text files that are not Unicode, as in cp1250; none: guessed")
    allow_commands: bool = setting(False, "run the shell commands in a wav.scp or a manifest")
    min_usable: float = setting(0.2, "fail if a smaller share of a source is usable", at_least=0, at_most=1)
    pack: bool | None = setting(
        None,
        f"copy the audio into plain tar shards, in MANIFEST_DIR/{PACKS}; none: as the last time, or else 0",
    )
    world_size: int = setting(1, "processes to share the work; torchrun and srun set it", at_least=1)
    num_workers: int | None = setting(
        None, "threads per process that decode; none: one per core, up to 16", at_least=1
    )
    download_dir: Path | None = setting(None, "for archives and their audio; none: MANIFEST_DIR/download")
    mirror: str | None = setting(None, f"a server in place of {DEFAULT_MIRROR}")
    moved: bool = setting(
        False, "the sources were prepared here before, from another place: refuse any other change"
    )

    def check(self) -> None:
        try:
            codecs.lookup(self.encoding or "utf-8")
        except LookupError:
            raise UserError(f"--encoding {self.encoding} is unknown. Give one such as cp1252.") from None
        if self.audio_root and not self.audio_root.is_dir():
            raise UserError(f"--audio-root {self.audio_root} is not a folder. Check the path.")


def prepare(sources: Sequence[str], config: PrepareConfig) -> None:
    launch(partial(_run_rank, sources, config), config.world_size, None)


def _run_rank(sources: Sequence[str], config: PrepareConfig, place: Place) -> None:
    world = join_world(place, "cpu").patient()
    crew = Crew(world, config.num_workers or min(_MOST_THREADS, place.cores()))
    if world.is_main:
        with crew.leading():
            _prepare([each for source in sources for each in expand(source)], config, crew)
    else:
        crew.serve()


def _prepare(sources: Sequence[str], config: PrepareConfig, crew: Crew) -> None:
    """All sources are read before any audio is, so that a mistake in the last one costs no hours."""
    if DOWNLOADS.keys().isdisjoint(sources):
        config.refuse(["mirror"], "a corpus to download")
    if set(NAMED).isdisjoint(sources):
        config.refuse(["download_dir"], "a corpus to download")
    reader, by_name = TextReader(config.encoding), dict[str, dict[str, Corpus]]()
    for source in sources:
        corpus = _read(source, config, reader)
        by_name.setdefault(corpus.name, {})[origin_of(source)] = corpus
    reader.announce_guesses()
    if not reader.guessed:
        config.refuse(["encoding"], "a text file that is not Unicode")
    if not any(part.has_lists for parts in by_name.values() for part in parts.values()):
        config.refuse(["audio_root"], "a list that names the audio")
    with locks.exclusive(config.manifest_dir / ".prepare.lock", "`earful prepare`", "--manifest-dir"):
        for name, parts in by_name.items():
            _prepare_corpus(join(name, parts.values()), SEPARATOR.join(parts), by_name, config, crew)
    review_folder(config.manifest_dir, by_name)


def _read(source: str, config: PrepareConfig, reader: TextReader) -> Corpus:
    store = (config.download_dir or config.manifest_dir / "download").resolve()
    if source == "sample":
        logger.info("The sample is synthetic speech: it shows that the recipe runs, not what it is worth.")
        return read_librispeech("sample", unpack_sample(store), reader)
    if source in DOWNLOADS:
        splits = download_corpus(source, store, config.mirror or DEFAULT_MIRROR)
        return read_librispeech("librispeech", splits, reader)
    path = Path(source)
    if not (path.is_dir() or path.is_file()):
        raise UserError(
            f"{source} does not exist. Give a folder, a list, shards, or one of: {', '.join(NAMED)}."
        )
    # A list that is a link, as in the hub's cache, still names audio beside the link.
    path = path.resolve() if path.is_dir() else path.parent.resolve() / path.name
    root = config.manifest_dir.resolve()
    holds_root = root.is_relative_to(path)
    corpus = read_source(path, reader, config.audio_root, lambda file: holds_root and is_copy(file, root))
    if path.is_dir():  # The manifests may be inside it.
        corpus.utterances = [each for each in corpus.utterances if not is_copy(each.path, root)]
    if not corpus.utterances and not corpus.shards:
        raise UserError(
            f"{source} holds or names no audio file. Check it.{by_reason(list(corpus.rejected.items()))}"
        )
    command = next((each.path for each in corpus.utterances if each.path.endswith("|")), None)
    if command and not config.allow_commands:
        raise UserError(
            f"{source} gets audio from shell commands, as in: {command.partition(' && ')[2][:200]} "
            "If you trust them, give --allow-commands 1."
        )
    return corpus


def _prepare_corpus(
    corpus: Corpus, origin: str, named: Collection[str], config: PrepareConfig, crew: Crew
) -> None:
    folder = config.manifest_dir
    ledger, copies = Ledger.of(folder, corpus.name), folder.resolve() / COPIES
    own_packs = copies.with_name(PACKS) / corpus.name
    was_packed = any(copy.endswith(".tar") for copy in ledger.copies)
    packs = own_packs if (was_packed if config.pack is None else config.pack) else None
    if corpus.shards:
        list_shards(corpus, packs, ledger.journal_of("shards"), crew)
    auditor = Auditor(corpus.utterances, ledger.journal, copies / corpus.name)
    inputs = digest_of(chain([origin, corpus.rejected, bool(packs)], auditor.jobs.items()))
    if ledger.is_current(inputs):
        logger.info("The manifests of %s in %s are up to date.", corpus.name, folder)
        return

    def name_of(split: str) -> str:
        return f"{corpus.name}_cuts_{split}.jsonl.gz"

    names = {name_of(utterance.split) for utterance in corpus.utterances}
    ledger.refuse_others_files(names)
    (folder / READERS_LOCK).touch()
    findings = auditor.run(crew)
    ledger.rejected, ledger.repaired = [*corpus.rejected.items(), *rejections(findings)], repairs(findings)
    _require_enough(findings, ledger, in_brief(origin), config.min_usable)

    pieces = pieces_of(findings)
    former = former_name(ledger, pieces, named, config.moved)
    before, replaced = (former or ledger).cuts(), {*names, *ledger.manifests, *(former or ledger).manifests}
    splits = by_split(pieces, before, {cut.id: cut for cut in _cuts_in(folder, without=replaced)})
    if config.moved:
        require_same(before, splits | finetuning_subsets(splits), origin, folder)
    recorded = {Path(copy).name for copy in (former or ledger).copies}
    refuse_losing_packs(chain(*before.values()), {piece.facts.checksum for piece in pieces}, recorded)
    if packs:
        splits = pack(splits, packs, ledger.journal_of("packs"), crew)
    splits |= finetuning_subsets(splits)
    manifests = {name_of(split): pieces for split, pieces in splits.items()}
    ledger.claim(origin, manifests, quietly=config.moved)
    changed = write_manifests(folder, manifests)
    if former:
        logger.info("%s is now %s, so its manifests are replaced.", former.source, origin)
        former.retire()
    shards = {str(shard.path) for shard in corpus.shards}
    read = {file_of(piece.facts.path) for pieces in splits.values() for piece in pieces}
    named_files = {file_of(piece.utterance.path) for piece in pieces}
    in_use = {file for file in read - shards if file not in named_files or Path(file).parent == packs}
    may_pass = any(_PASSING.search(reason) for _, reason in ledger.rejected)
    ledger.finish(None if may_pass else inputs, manifests, in_use)
    if stores := [store for store in (copies, copies.with_name(PACKS)) if store.is_dir()]:
        needed = read | shards | {file_of(cut.path) for cut in _cuts_in(folder, without=manifests)}
        for store, each in product(stores, filter(None, (ledger, former))):
            sweep(store / each.corpus, needed, recorded)
    if changed:
        for name, pieces in manifests.items():
            describe_split(folder / name, pieces)
        describe_text([utterance.text for utterance in corpus.utterances if utterance.text])
    else:
        logger.info("The manifests of %s in %s are up to date.", corpus.name, folder)
    if packs:
        logger.info("The audio is read from %d tars, in %s.", len(in_use), packs)
    elif in_use:
        logger.info("%d files are read from converted copies, in %s.", len(in_use), copies / corpus.name)
    describe_notes(folder, ledger.repaired, ledger.rejected)


def _require_enough(findings: list[Finding], ledger: Ledger, origin: str, least: float) -> None:
    usable = sum(not found.verdict.rejection for found in findings)
    entries = usable + sum(not reason.startswith(NO_AUDIO) for _, reason in ledger.rejected)
    if usable and usable >= least * entries:
        return
    ledger.inputs = None
    ledger.save()
    path, reason = (rejections(findings) or ledger.rejected)[0]
    share = f"Only {usable:,} of the {entries:,} entries" if usable else "None of the audio"
    remedy = "To go on with the rest, lower --min-usable." if usable else "Check the files, or --audio-root."
    raise UserError(
        f"{share} in {origin} can be used:{by_reason(ledger.rejected)}\nThe first is {path}: {reason}. "
        f"{ledger.path.with_name('rejected.tsv')} lists them all. {remedy}"
    )


def _cuts_in(folder: Path, without: Collection[str]) -> Iterator[Cut]:
    for manifest in find_manifests(folder):
        if manifest.name not in without:
            with suppress(UserError):  # Whatever reads someone else's bad manifest will report it.
                yield from read_manifest_cuts(manifest)
