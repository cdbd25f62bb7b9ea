"""From a search's tokens to words with their times."""

import codecs
import math
import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from urllib.parse import quote

from earful.batch import FRAME_RATE
from earful.objectives.recognition.emission import Emission
from earful.text.spacing import UNSPACED_LETTER
from earful.text.vocabulary import Vocabulary

_LONGEST_TOKEN, _LONGEST_GAP, _LONGEST_WORD = 1.0, 1.0, 5.0  # Seconds
# Spaces separate a CTM's fields, and ;; begins a comment. %XX would read as an escape.
_ACTIVE_IN_CTM = re.compile(r"\s|^;(?=;)|%(?=[0-9A-Fa-f]{2})")


@dataclass
class Word:
    text: str
    start: float  # Seconds
    end: float
    confidence: float  # The probability of its least sure token.
    spaced: bool = True  # Whether a space comes before it.


def words_of(emissions: Iterable[Emission], vocabulary: Vocabulary) -> list[Word]:
    """In a script without spaces, each character is a word. So is each part of one that a pause splits."""
    words, spaced = list[Word](), True
    decoder = codecs.getincrementaldecoder("utf-8")("ignore")
    for token, frame, frames, log_probability in emissions:
        start, sure = frame / FRAME_RATE, math.exp(log_probability)
        end = (frame + min(frames, _LONGEST_TOKEN * FRAME_RATE)) / FRAME_RATE  # A held note can hold a token.
        for letter in decoder.decode(vocabulary.spellings[token]):
            if letter.isspace():
                spaced = True
                continue
            if (
                spaced
                or (UNSPACED_LETTER.match(letter) and unicodedata.category(letter)[0] != "M")
                or start - words[-1].end > _LONGEST_GAP
                or end - words[-1].start > _LONGEST_WORD
            ):
                if words:  # A transducer may emit several words in one frame.
                    words[-1].end = max(words[-1].start, min(words[-1].end, start))
                words.append(Word("", start, end, sure, spaced))
            word, spaced = words[-1], False
            word.text, word.end, word.confidence = word.text + letter, end, min(word.confidence, sure)
    return words


def as_text(words: Iterable[Word]) -> str:
    return "".join(" " * word.spaced + word.text for word in words).lstrip()


def as_ctm(id: str, words: Iterable[Word]) -> str:
    """A space in the id is spelt %20, as in a URL, so that distinct ids stay so."""
    id = _ACTIVE_IN_CTM.sub(lambda found: quote(found[0]), id)
    return "".join(f"{id} 1 {w.start:.2f} {w.end - w.start:.2f} {w.text} {w.confidence:.3f}\n" for w in words)
