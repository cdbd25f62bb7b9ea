"""Cutting a long recording into clips with their words, when its text has no times and may be inexact.

Runs of letters on which the text and the greedy hypothesis agree are anchors. What lies between two
anchors is force-aligned, and is left out if it fits badly. The rest is cut at pauses.
"""

import math
import re
from collections.abc import Iterator
from functools import cache
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from earful.decoding.forced_alignment import align_text, is_numeral
from earful.objectives.recognition.greedy_search import emissions_along
from earful.text.edits import stretches
from earful.text.rule import DEFAULT, UNSPACED_LETTER
from earful.text.vocabulary import BLANK, Vocabulary

_SHORTEST, _LONGEST = 2.0, 15.0  # Seconds of a clip. Training keeps cuts of 2 s.
_ANCHOR = 10  # Bytes of UTF-8, without spaces.
_UNSPELT = b"\xff"  # For a word such as 14. No hypothesis has this byte.
_MOST_LOSS, _LOSS_PER_TOKEN = 15.0, 1.0  # Nats by which the text between two anchors may be less likely.
_MARGIN = 0.3  # Seconds of a pause that a clip keeps at either end.
# In seconds of speech that are worth giving up: for one more clip, and for an edge that has no pause at all.
_CLIP_COST, _EDGE_COST, _SAFE_PAUSE = 0.1, 1.0, 0.3
_WORD = re.compile(rf"[^\w\s]*{UNSPACED_LETTER.pattern}[^\w\s]*|(?:(?!{UNSPACED_LETTER.pattern})\S)+")


class Segment(NamedTuple):
    start: float  # Seconds
    end: float
    text: str  # As it was written.
    heard: str  # The greedy hypothesis, without spaces.
    is_kept: bool  # Otherwise it is all that lies between two clips, and either text may be empty.


class _Word(NamedTuple):
    place: int  # In the text.
    ruled: str  # What the model's rule makes of it.
    spelling: bytes


class _Join(NamedTuple):
    """A place between two words of the text, and the same place in the audio."""

    word: int
    letter: int  # Of the hypothesis, in bytes.
    before: int  # The frame at which the last letter ended,
    after: int  # and that at which the next begins.


def segment(scores: Tensor, text: str, vocabulary: Vocabulary, frame_rate: int) -> list[Segment]:
    """`scores` are the CTC head's log probabilities, (frames, tokens). Memory grows linearly with them."""
    text = vocabulary.rule.without_tags(text) if vocabulary.rule.name == DEFAULT else text
    words = _words(text, vocabulary)
    heard, ends, starts = _greedy_letters(scores, vocabulary)
    joins = [_Join(w, n, ends[n], starts[n]) for w, n in _anchored(words, heard) if ends[n] <= starts[n]]

    def fits(first: _Join, last: _Join) -> bool:
        own = words[first.word : last.word]
        if last.before - first.after > _LONGEST * frame_rate:
            return False
        if b"".join(word.spelling for word in own) == heard[first.letter : last.letter]:
            return True
        start = max(first.before, first.after - frame_rate)
        end = min(last.after, last.before + frame_rate)
        return _fits(scores[start:end], " ".join(word.ruled for word in own), vocabulary, frame_rate)

    def between(first: _Join, last: _Join, is_kept: bool) -> Segment:
        start, end = _times(first, last, frame_rate, len(scores))
        places = [words[join.word].place if join.word < len(words) else len(text) for join in (first, last)]
        said = heard[first.letter : last.letter].decode(errors="ignore")
        return Segment(start, max(start, end), " ".join(text[slice(*places)].split()), said, is_kept)

    clips = _choose_clips(joins, [fits(*pair) for pair in pairwise(joins)], frame_rate, len(scores))
    edges = [0, *(edge for clip in clips for edge in clip), len(joins) - 1]
    return [
        between(joins[first], joins[last], is_kept=number % 2 == 1)
        for number, (first, last) in enumerate(pairwise(edges))
        if first < last
    ]


def _words(text: str, vocabulary: Vocabulary) -> list[_Word]:
    """In a script without spaces, each character is one. Punctuation goes with the word before it."""

    @cache
    def read(written: str) -> tuple[str, bytes]:
        ruled = vocabulary.rule(written)
        if is_numeral(ruled) and vocabulary.encode(ruled) is None:
            return ruled.replace(" ", ""), _UNSPELT  # The rule splits 1,000.
        spelling = b"".join(vocabulary.spellings[token] for token in vocabulary.encode_known(ruled))
        return ruled, spelling.replace(b" ", b"") or _UNSPELT

    words = (_Word(found.start(), *read(found[0])) for found in _WORD.finditer(text))
    return [word for word in words if word.ruled]


def _greedy_letters(scores: Tensor, vocabulary: Vocabulary) -> tuple[bytes, list[int], list[int]]:
    """Also, for each place between them, the frames at which the letter before ends and the next begins."""
    best = scores.max(-1)
    letters = bytearray()
    ends, starts = [0], []
    for token, frame, frames, _ in emissions_along(best.indices.numpy(), best.values.numpy()):
        spelling = vocabulary.spellings[token].replace(b" ", b"")
        letters += spelling
        starts += [frame] * len(spelling)
        ends += [frame + frames] * len(spelling)
    return bytes(letters), ends, [*starts, len(scores)]


def _anchored(words: list[_Word], heard: bytes) -> Iterator[tuple[int, int]]:
    """In order: the words that begin inside an anchor or at its edge, each with its place in `heard`."""
    written = b"".join(word.spelling for word in words)
    word_at = {place: n for n, place in enumerate(accumulate((len(w.spelling) for w in words), initial=0))}
    # Single letters would also match here and there in a paragraph that was not spoken.
    runs = ([side[n : n + _ANCHOR] for n in range(len(side) - _ANCHOR + 1)] for side in (written, heard))
    last = (0, 0)
    yield last
    for ref, hyp, same in stretches(*runs):
        for offset in range(len(ref) + _ANCHOR if same and ref else 0):
            join = word_at.get(ref.start + offset, -1), hyp.start + offset
            if join[0] >= last[0] and join[1] >= last[1] and join != last:
                yield (last := join)
    if last != (len(words), len(heard)):
        yield len(words), len(heard)


def _fits(scores: Tensor, text: str, vocabulary: Vocabulary, frame_rate: int) -> bool:
    """Spaces do not count, since the joins pay no heed to the frames that have them."""
    silent = [BLANK, *(token for token, spelling in enumerate(vocabulary.spellings) if spelling == b" ")]
    scores = torch.cat([scores, torch.full_like(scores[:1], -100)])  # A frame for the last space.
    scores[-1, BLANK] = 0
    scores[:, silent] = scores[:, silent].amax(-1, keepdim=True)
    aligned = align_text(scores, text, vocabulary, frame_rate)
    # The number of a page or a verse fits any frames too, but nothing is heard there.
    is_spoken = all(word.confidence > 0 for word in aligned.words if is_numeral(word.text))
    return is_spoken and aligned.misfit <= _LOSS_PER_TOKEN + _MOST_LOSS / aligned.tokens


def _times(first: _Join, last: _Join, frame_rate: int, frames: int) -> tuple[float, float]:
    """Neighbours share the pause between them."""
    earliest = (first.before + first.after) / 2 if first.letter else 0
    latest = (last.before + last.after) / 2 if last.after < frames else frames
    margin = _MARGIN * frame_rate
    return max(earliest, first.after - margin) / frame_rate, min(latest, last.before + margin) / frame_rate


def _choose_clips(
    joins: list[_Join], fits: list[bool], frame_rate: int, frames: int
) -> list[tuple[int, int]]:
    """The first and last join of each, so that they keep much speech and end in long pauses.

    `fits` says whether the text fits from each join to the next.
    """
    pauses = np.array(
        [join.after - join.before if join.letter > 0 and join.after < frames else math.inf for join in joins]
    )
    costs = (_EDGE_COST * (1 - pauses / frame_rate / _SAFE_PAUSE).clip(0)).tolist()
    spoken = list(accumulate(((b.before - a.after) / frame_rate for a, b in pairwise(joins)), initial=0.0))
    # The best choice up to each join: its worth, and where the clip that ends there begins, if one does.
    best: list[tuple[float, int | None]] = [(0.0, None)]
    for last in range(1, len(joins)):
        choice: tuple[float, int | None] = best[-1][0], None
        for first in range(last - 1, -1, -1):
            start, end = _times(joins[first], joins[last], frame_rate, frames)
            if not fits[first] or end - start > _LONGEST:
                break
            worth = best[first][0] + spoken[last] - spoken[first] - costs[first] - costs[last] - _CLIP_COST
            if end - start >= _SHORTEST and joins[first].word < joins[last].word and worth > choice[0]:
                choice = worth, first
        best.append(choice)
    clips = []
    last = len(joins) - 1
    while last:
        begins = best[last][1]
        if begins is not None:
            clips.append((begins, last))
        last = last - 1 if begins is None else begins
    return clips[::-1]
