"""Once all signals are in: asking about what is in doubt, and saying what is left out."""

import logging
import shlex
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import replace
from pathlib import Path

from earful.errors import UserError, some_of
from earful.prepare.corpus import Corpus
from earful.prepare.split_names import DOUBTFUL
from earful.prepare.splits import LEFT_OUT, SKIP, STRAY, SplitRule, is_split, kind_of, strongest

logger = logging.getLogger(__name__)

_EXPLAINED = {"unlisted": " (audio that no list names)", "blank": " (rows without a split)"}


def doubts_among(splits: Iterable[str]) -> set[str]:
    return {split[1:] for split in set(splits) if kind_of(split) in (DOUBTFUL, STRAY)}


def ask_about(doubts: Collection[str], where: str) -> None:
    if names := sorted(doubts):
        listed = some_of([name + _EXPLAINED.get(name, "") for name in names], 20)
        raise UserError(
            f"It is not clear whether to train on {listed}, in {where}. Say so for each, as in --split "
            f"{shlex.quote(f'{names[0]}=test')}. The answers are train, dev, test, skip, and none for a "
            "speaker or another name that is no split."
        )


def take_unlisted(corpora: Collection[Corpus], rule: SplitRule) -> None:
    """Audio that a list or a file of segments passes over stays out, unless the user asks for it."""
    named = {row.path for corpus in corpora for row in corpus.utterances}
    for corpus in corpora:
        rows = list({row.path: row for row in corpus.unlisted if row.path not in named}.values())
        corpus.unlisted = []
        if rows:
            split = rule.answered(f"{LEFT_OUT}unlisted", "unlisted")
            corpus.utterances += [replace(row, split=strongest(split, row.split)) for row in rows]
            named.update(row.path for row in rows)


def settle(corpus: Corpus, where: str) -> None:
    """Afterwards each utterance is in a split. A shard's may be empty, as its clips can have their own."""
    ask_about(doubts_among(corpus.splits), where)
    if all(map(is_split, corpus.splits)):
        return
    left_out = [(row.split, row.path) for row in corpus.utterances if not _stays(row.split)]
    left_out += [(shard.split, str(shard.path)) for shard in corpus.shards if not _stays(shard.split)]
    corpus.shards = [shard for shard in corpus.shards if _stays(shard.split)]
    corpus.utterances = [
        row if row.split else replace(row, split="train") for row in corpus.utterances if _stays(row.split)
    ]
    for split, count in Counter(split for split, _ in left_out).items():
        paths = [path for its, path in left_out if its == split]
        some = some_of([Path(path).name for path in paths], 3)
        if split == SKIP:
            logger.info(f"As --split asks, {count:,} clips or shards of {where} are left out: {some}.")
        else:
            logger.warning(
                f"{count:,} clips or shards of {where} are in none of its splits ({split[1:]}), and are left "
                f"out: {some}. --split {shlex.quote(f'{split[1:]}=train')} adds them."
            )


def _stays(split: str) -> bool:
    return kind_of(split) not in (SKIP, LEFT_OUT)
