"""The likeliest times of a given text in one cut's CTC scores."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torchaudio.functional import forced_align

from earful.decoding.words import Word, words_of
from earful.objectives.recognition.ctc import frames_needed
from earful.objectives.recognition.greedy_search import Emission, emissions_along, tokens_of
from earful.text.edits import stretches
from earful.text.rule import UNSPACED_LETTER
from earful.text.vocabulary import BLANK, Vocabulary

_LARGEST_TRELLIS = 10**9  # Frames × tokens: about 20 minutes of speech, and 2 GB.
_TOKENS_AT_ONCE = 2000  # A longer text is split,
_SURE_RUN = 8  # in the middle of so many tokens on which the greedy hypothesis agrees with it.
_WILDCARD_COST = 0.01  # Nats a frame, so that a wildcard takes only what its neighbours do not want.
_LETTERS_PER_DIGIT = 15  # As in 777,777: room to say a numeral, and not a sentence.
_UNEXPLAINED = 5.0  # Nats for each further letter of the greedy hypothesis there.
_NUMERAL_OR_NOT = re.compile(r"[-+$€£]*\d(?:[\d.,:]*\d)?%?|(?:(?![-+$€£]?\d).)+")


class Aligned(NamedTuple):
    misfit: float  # Nats per token by which the transcript is less likely than the greedy hypothesis.
    words: list[Word]
    hypothesis: str  # The greedy one.
    tokens: int = 1  # Of the longer of the two.


def is_numeral(word: str) -> bool:
    return any(map(str.isnumeric, UNSPACED_LETTER.sub("", word)))


def align_text(scores: Tensor, text: str, vocabulary: Vocabulary, frame_rate: int) -> Aligned:
    """A word that the model cannot spell, such as 14, gets a wildcard token, which fits any frames."""
    best = scores.max(-1)
    best_path, best_scores = best.indices.numpy(), best.values.numpy()
    greedy = emissions_along(best_path, best_scores)
    hypothesis = vocabulary.decode(tokens_of(greedy))
    wildcard = scores.shape[1]
    spelt = list(_spelt_words(text, vocabulary, wildcard))
    tokens = [token for _, spelling in spelt for token in spelling]
    scores = torch.cat([scores, best.values[:, None] - _WILDCARD_COST], 1)
    path = _best_path(scores, tokens, greedy)
    if path is None:
        return Aligned(math.inf, [], hypothesis)

    path_scores = scores.numpy()[np.arange(len(path)), path]
    loss = float((best_scores - path_scores)[path != wildcard].sum())
    emissions = iter(emissions_along(path, path_scores))
    timed = []
    for word, spelling in spelt:
        found = list(islice(emissions, len(spelling)))
        if spelling[0] == wildcard:
            frames = slice(found[0].frame, found[0].frame + found[0].frames)
            parts = words_of(emissions_along(best_path[frames], best_scores[frames]), vocabulary, frame_rate)
            room = _LETTERS_PER_DIGIT * len(word) if is_numeral(word) else 0
            loss += _UNEXPLAINED * max(0, sum(len(part.text) for part in parts) - room)
            confidence = min((part.confidence for part in parts), default=0)
            timed.append(Word(word, frames.start / frame_rate, frames.stop / frame_rate, confidence))
            continue
        parts = words_of(found, vocabulary, frame_rate)
        if len(parts) > 1 and UNSPACED_LETTER.search(word):
            timed += parts
        else:  # Of a word that a long pause splits, the larger part gives the times.
            timed.append(replace(max(parts, key=lambda part: len(part.text)), text=word))
    length = max(len(tokens), len(greedy), 1)
    return Aligned(loss / length, timed, hypothesis, length)


def _spelt_words(text: str, vocabulary: Vocabulary, wildcard: int) -> Iterator[tuple[str, list[int]]]:
    """In a script without spaces, a numeral is a word of its own, but gains no spaces by that."""
    for word in text.split():
        parts = _NUMERAL_OR_NOT.findall(word) if UNSPACED_LETTER.search(word) else [word]
        for place, part in enumerate(parts):
            spelling = _spell(part, vocabulary, wildcard)
            for edge, is_inner in ((0, place > 0), (-1, place < len(parts) - 1)):
                if is_inner and spelling[edge] != wildcard and vocabulary.spellings[spelling[edge]] == b" ":
                    del spelling[edge]
            yield part, spelling


def _spell(word: str, vocabulary: Vocabulary, wildcard: int) -> list[int]:
    known = vocabulary.encode_known(word)
    if vocabulary.decode(known) and not (is_numeral(word) and vocabulary.encode(word) is None):
        return known
    return [wildcard, *(token for token in known[-1:] if vocabulary.spellings[token] == b" ")]


def _best_path(scores: Tensor, tokens: list[int], greedy: list[Emission]) -> np.ndarray | None:
    """Each frame's token. `None` if they do not fit, or are many and nowhere like the greedy hypothesis."""
    path = np.full(len(scores), BLANK)
    joins = [(0, 0), *_joins(tokens, greedy), (len(scores), len(tokens))]
    for (start, first), (end, last) in pairwise(joins):
        part = tokens[first:last]
        if frames_needed(part) > end - start or len(part) * (end - start) > _LARGEST_TRELLIS:
            return None
        if part:
            path[start:end] = forced_align(scores[None, start:end], torch.tensor([part]), blank=BLANK)[0][0]
    return path


def _joins(tokens: list[int], greedy: list[Emission]) -> Iterator[tuple[int, int]]:
    """Frames, and the tokens that surely begin there. The trellis of a whole hour would not fit in memory."""
    if len(tokens) <= _TOKENS_AT_ONCE:
        return
    previous = 0
    for ref, hyp, same in stretches(tokens, tokens_of(greedy)):
        if not same:
            continue
        for offset in range(_SURE_RUN // 2, len(ref) - _SURE_RUN // 2 + 1):
            place = ref[offset]
            if place - previous >= _TOKENS_AT_ONCE and tokens[place] != tokens[place - 1]:
                yield greedy[hyp[offset]].frame, place
                previous = place
