"""`earful prepare`: read the sources, check their audio, write their manifests."""

import logging
import os
import re
from collections.abc import Collection, Sequence
from functools import partial
from itertools import chain
from pathlib import Path

from earful.audio.members import file_of
from earful.data.leaks import held_out_manifests
from earful.data.manifest import READERS_LOCK, Cut, corpus_of
from earful.errors import PASSING_ERRORS, UserError, some_of
from earful.io import locks
from earful.io.identity import digest_of
from earful.prepare.audit import Auditor, AuditResult, is_trained_on
from earful.prepare.config import PrepareConfig
from earful.prepare.copies import COPIES, PACKS, is_copy
from earful.prepare.corpus import Corpus, join
from earful.prepare.last_copies import (
    LastCopies,
    Originals,
    delete_unused_copies,
    find_last_copies,
    keep_earlier_manifests,
    keep_path_ids,
    warn_of_missing_sources,
)
from earful.prepare.leaks import LeakFilter, leaks_in, refuse_leaks
from earful.prepare.ledger import SEPARATOR, Ledger
from earful.prepare.manifests import cuts_in, finetuning_subsets, manifest_name, write_manifests
from earful.prepare.moves import (
    former_name,
    origin_of,
    refuse_replacing_others,
    require_same_cuts,
    sources_left_in_copies,
)
from earful.prepare.naming import Piece, assign_ids, pieces_of, with_checksums
from earful.prepare.packing import pack, packed_corpus, without_stale_duplicates
from earful.prepare.readers.shard_listing import describe_members, list_shards
from earful.prepare.readers.shards import expand_pattern
from earful.prepare.readers.sources import read_sources
from earful.prepare.summary import (
    describe_notes,
    describe_split,
    describe_text,
    rejections,
    repairs,
    review_folder,
)
from earful.prepare.usable import require_enough_usable
from earful.runtime.launch import launch
from earful.runtime.pool import WorkerPool
from earful.runtime.world import Place
from earful.runtime.world import join as join_world

logger = logging.getLogger(__name__)

_MOST_THREADS = 16
# Reasons for a rejection that lie with the disk. The last is libsndfile's word for them.
_TRANSIENT = re.compile(
    "|".join([*map(os.strerror, PASSING_ERRORS), "permission denied", "system error"]), re.I
)


def prepare(sources: Sequence[str], config: PrepareConfig) -> None:
    launch(partial(_run_rank, sources, config), config.world_size, None)


def _run_rank(sources: Sequence[str], config: PrepareConfig, place: Place) -> None:
    world = join_world(place, "cpu").with_long_timeout()
    pool = WorkerPool(world, config.num_workers or min(_MOST_THREADS, place.cores()))
    if world.is_main:
        with pool.leading():
            _prepare([each for source in sources for each in expand_pattern(source)], config, pool)
    else:
        pool.serve()


def _prepare(sources: Sequence[str], config: PrepareConfig, pool: WorkerPool) -> None:
    by_name = _read(sources, config)  # All before any audio, so that a mistake costs no hours.
    with locks.exclusive(config.manifest_dir / ".prepare.lock", "`earful prepare`", "--manifest-dir"):
        for name in sorted(by_name, key=lambda name: _may_train(by_name[name].values())):
            _Preparation(name, by_name[name], config, pool).run(by_name)
        leaks = leaks_in(config.manifest_dir)
        for name in sorted({corpus_of(Path(leak.manifest)) for leak in leaks}.intersection(by_name)):
            logger.info("%s has audio that another corpus holds out, and is written again without it.", name)
            _Preparation(name, by_name[name], config, pool).run(by_name, force=True)
        refuse_leaks(leaks and leaks_in(config.manifest_dir), config.manifest_dir)
    review_folder(config.manifest_dir, by_name)


def _may_train(parts: Collection[Corpus]) -> bool:
    """Corpora that only hold audio out go first, so that the others are written once."""
    return any(part.shards or any(map(is_trained_on, part.utterances)) for part in parts)


def _read(sources: Sequence[str], config: PrepareConfig) -> dict[str, dict[str, Corpus]]:
    """By the name of each corpus, its parts by their origin."""
    outlived = sources_left_in_copies(sources, config.manifest_dir)
    present = [source for source in sources if source not in outlived]
    by_name: dict[str, dict[str, Corpus]] = {}
    for name, parts in read_sources(present, config).items() if present else ():
        for origin, part in parts.items():
            by_name.setdefault(packed_corpus(part) or name, {})[origin] = part
    for source, name in outlived.items():
        by_name.setdefault(name, {})[origin_of(source)] = Corpus(name)
    return by_name


class _Preparation:
    """Of one corpus. `parts` are its sources, by their origin."""

    def __init__(self, name: str, parts: dict[str, Corpus], config: PrepareConfig, pool: WorkerPool) -> None:
        self.name, self.parts, self.config, self.pool = name, parts, config, pool
        self.origin = SEPARATOR.join(parts)
        self.folder, self.root = config.manifest_dir, config.manifest_dir.resolve()
        self.ledger = Ledger.of(self.folder, name)
        if config.pack is not None:
            self.ledger.packing = config.pack
        self.copies = self.root / COPIES / name
        self.packs = self.root / PACKS / name if self.ledger.packing else None
        self.corpus = join(name, parts.values())
        journal = self.ledger.journal_of("shards")
        self.listing = list_shards(self.corpus, self.packs, config.encoding, journal, pool)
        describe_members(self.corpus, self.listing.unpacked)
        self.corpus.utterances += self.listing.restored

    def run(self, named: Collection[str], force: bool = False) -> None:
        """`named` are all the corpora of this command."""
        auditor = Auditor(self.corpus.utterances, self.ledger.journal, self.copies)
        inputs = digest_of(chain([self.origin, self.corpus.rejected, bool(self.packs)], auditor.jobs.items()))
        if self.ledger.is_current(inputs) and not force:
            logger.info("The manifests of %s in %s are up to date.", self.name, self.folder)
            delete_unused_copies(self.ledger, [self.name])
        else:
            self.ledger.refuse_others_files(
                {manifest_name(self.name, each.split) for each in self.corpus.utterances}
            )
            (self.folder / READERS_LOCK).touch()
            self._update(with_checksums(auditor.run(self.pool), self.listing.checksums), inputs, named)
        warn_of_missing_sources(self.ledger.repaired, self.folder)

    def _update(self, findings: list[AuditResult], inputs: str, named: Collection[str]) -> None:
        ledger, pieces = self.ledger, without_stale_duplicates(pieces_of(findings))
        former = former_name(ledger, pieces, named, self.config.moved)
        ledgers = [ledger, former] if former else [ledger]
        replaced = ledger.replaced_by(
            {manifest_name(self.name, p.utterance.split) for p in pieces}, self.origin
        )
        before = self._cuts_before(replaced, former, pieces)

        originals = Originals(ledgers)
        last = find_last_copies(before, findings, self.corpus.rejected, originals, self.root)
        kept = self._audit_last_copies(last)
        self._judge(findings, kept, last)

        outdated = {*replaced, *(former.manifests if former else ())}
        pieces = keep_path_ids(pieces, before, last) + pieces_of(kept)
        splits = assign_ids(pieces, before, {cut.id: cut for cut in cuts_in(self.folder, outdated)})
        leaks = LeakFilter(
            splits, [each for each in held_out_manifests(self.folder) if each.name not in outdated]
        )
        splits = leaks.apply(splits)
        ledger.rejected = [*ledger.rejected, *leaks.notes]
        if self.config.moved:
            require_same_cuts(before, splits | finetuning_subsets(splits), self.origin, self.folder)
        if self.packs:
            splits = pack(splits, self.packs, ledger.journal_of("packs"), self.pool)
        splits |= finetuning_subsets(splits)

        if last.changed:
            keep_earlier_manifests(self.folder, f"The audio of {some_of(sorted(last.changed))} has changed.")
        if leaked := leaks.leaked(before, splits):
            keep_earlier_manifests(
                self.folder,
                f"Until now, {len(leaked):,} training cuts had audio that is held out for dev or test: "
                f"{some_of(leaked)}. Publish no WER of a model that was trained on them.",
            )
        originals.update(
            chain(*before.values()), last.originals, chain(*splits.values()), self.listing.unpacked
        )
        self._write(splits, replaced, None if leaks.depends_on_others else inputs)
        if former:
            logger.info("%s is now %s, so its manifests are replaced.", former.source, self.origin)
            former.retire()
        delete_unused_copies(ledger, [each.corpus for each in ledgers])
        describe_notes(self.folder, ledger.repaired, ledger.rejected)

    def _cuts_before(
        self, replaced: list[str], former: Ledger | None, pieces: list[Piece]
    ) -> dict[str, list[Cut]]:
        """By split, those that `pieces` are to replace. `former` is this corpus under another name."""
        before = self.ledger.cuts(replaced)
        if not self.config.moved:  # That has a stricter rule.
            refuse_replacing_others(self.ledger, before, pieces, self.origin)
        for split, cuts in former.cuts(former.manifests).items() if former else ():
            before.setdefault(split, []).extend(cuts)
        return before

    def _audit_last_copies(self, last: LastCopies) -> list[AuditResult]:
        if not last.utterances:
            return []
        findings = Auditor(last.utterances, self.ledger.journal_of("kept"), self.copies).run(self.pool)
        for path, reason in rejections(findings):
            if _TRANSIENT.search(reason):
                raise UserError(
                    f"{path} is the last copy of its audio, and cannot be read: {reason}. Try again."
                )
        return with_checksums(findings, last.checksums)

    def _judge(self, findings: list[AuditResult], kept: list[AuditResult], last: LastCopies) -> None:
        """Note what is rejected and repaired, and stop if too little is left."""
        saved = {original.path for original in last.originals.values()}
        findings = [found for found in findings if found.utterance.path not in saved] + kept
        self.ledger.rejected = [*self.corpus.rejected.items(), *rejections(findings)]
        self.ledger.repaired = [*repairs(findings), *last.notes()]
        require_enough_usable(findings, self.ledger, self.origin, self.config.min_usable)

    def _write(self, splits: dict[str, list[Piece]], replaced: list[str], inputs: str | None) -> None:
        """Without `inputs`, the next run looks at the corpus again."""
        manifests = {manifest_name(self.name, split): pieces for split, pieces in splits.items()}
        self.ledger.claim(self.origin, self._origins(splits), replaced)
        changed = write_manifests(self.folder, manifests)
        files = {file_of(piece.facts.path) for piece in chain(*splits.values())}
        copies = {file for file in files if is_copy(file, self.root)}
        may_pass = any(_TRANSIENT.search(reason) for _, reason in self.ledger.rejected)
        self.ledger.finish(None if may_pass else inputs, manifests, {*copies, *self.listing.unpacked})
        if changed:
            for name, pieces in manifests.items():
                describe_split(self.folder / name, pieces)
            describe_text([utterance.text for utterance in self.corpus.utterances if utterance.text])
        else:
            logger.info("The manifests of %s in %s are up to date.", self.name, self.folder)
        if self.packs:
            logger.info("The audio is read from %d tars, in %s.", len(copies), self.packs)
        elif copies:
            logger.info("%d files are read from converted copies, in %s.", len(copies), self.copies)

    def _origins(self, splits: Collection[str]) -> dict[str, list[str]]:
        """By manifest, the sources that may have given cuts to it."""
        own = {
            origin: {each.split for each in part.utterances} | {shard.split for shard in part.shards}
            for origin, part in self.parts.items()
        }
        origins = {}
        for split in splits:
            # A shard whose name tells no split may hold any.
            found = [origin for origin, named in own.items() if split in named or "" in named]
            origins[manifest_name(self.name, split)] = found or list(self.parts)
        return origins
