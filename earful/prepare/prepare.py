"""`earful prepare`: read the sources, check their audio, write their manifests."""

import logging
import os
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, product
from pathlib import Path

from earful.audio.members import file_of
from earful.data.manifest import READERS_LOCK, Cut, find_manifests, read_manifest_cuts
from earful.disk import locks
from earful.disk.identity import digest_of
from earful.errors import PASSING_ERRORS, UserError
from earful.prepare.arguments import read_sources
from earful.prepare.auditor import Auditor, Finding
from earful.prepare.config import PrepareConfig
from earful.prepare.copies import COPIES, PACKS, refuse_losing_packs, sweep
from earful.prepare.corpus import NO_AUDIO, Corpus
from earful.prepare.ledger import SEPARATOR, Ledger, in_brief
from earful.prepare.manifests import finetuning_subsets, write_manifests
from earful.prepare.moves import former_name, require_same
from earful.prepare.naming import by_split, pieces_of
from earful.prepare.shards.listing import list_shards
from earful.prepare.shards.names import expand
from earful.prepare.shards.packing import pack
from earful.prepare.sources import join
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

logger = logging.getLogger(__name__)

_MOST_THREADS = 16
# Reasons for a rejection that lie with the disk. The last is libsndfile's word for them.
_PASSING = re.compile(
    "|".join([*map(os.strerror, PASSING_ERRORS), "permission denied", "system error"]), re.I
)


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
    by_name = read_sources(sources, config)  # All before any audio, so that a mistake costs no hours.
    with locks.exclusive(config.manifest_dir / ".prepare.lock", "`earful prepare`", "--manifest-dir"):
        for name, parts in by_name.items():
            _prepare_corpus(join(name, parts.values()), SEPARATOR.join(parts), by_name, config, crew)
    review_folder(config.manifest_dir, by_name)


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
