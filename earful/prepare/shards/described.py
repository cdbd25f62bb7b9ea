"""The clips of shards that were listed: their splits, and what lists and folders say about them."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from functools import cache

from earful.audio.members import file_of
from earful.errors import UserError
from earful.prepare.corpus import NO_AUDIO, Corpus, Utterance
from earful.prepare.file_index import FileIndex
from earful.prepare.layout import splits_of_listed
from earful.prepare.settling import settle, take_unlisted
from earful.prepare.splits import LEFT_OUT, SKIP, STRAY, SplitRule, kind_of, strongest, with_folder

_SEGMENT_NUMBER = re.compile(r"-sub\d+(?=\.\w+$)")  # NeMo adds it where a member has several rows.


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
        split = strongest(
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
    settle(corpus, f"the shards of {corpus.name}")
    corpus.shards = shards
    rule.unlisted_corpora.discard(corpus.name)
    rule.refuse_idle()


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
        elif kind_of(row.split) not in (SKIP, LEFT_OUT, STRAY):
            corpus.rejected[row.path] = NO_AUDIO
    return found


def _with_listed(clip: Utterance, listed: Utterance) -> Utterance:
    return replace(
        clip,
        id=listed.id if listed.span or listed.channel != clip.channel else clip.id,
        split=strongest(clip.split, listed.split),
        speaker=listed.speaker or clip.speaker,
        text=clip.text if listed.text is None else listed.text,
        span=listed.span,
        channel=listed.channel,
        recording=clip.id,
        in_samples=listed.in_samples,
        language=listed.language or clip.language,
    )
