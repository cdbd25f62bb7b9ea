"""From a search's tokens to words with their times."""

import codecs
import math
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass

from earful.batch import FRAME_RATE
from earful.objectives.recognition.emission import Emission
from earful.text.spacing import UNSPACED_LETTER
from earful.text.vocabulary import Vocabulary


@dataclass
class Word:
    text: str
    start: float  # Seconds
    end: float
    confidence: float  # The probability of its least sure token.
    spaced: bool = True  # Whether a space comes before it.


def words_of(emissions: Iterable[Emission], vocabulary: Vocabulary) -> list[Word]:
    """In a script without spaces, each character is a word."""
    words, spaced = list[Word](), True
    decoder = codecs.getincrementaldecoder("utf-8")("ignore")
    for token, frame, frames, log_probability in emissions:
        start, end, sure = frame / FRAME_RATE, (frame + frames) / FRAME_RATE, math.exp(log_probability)
        for letter in decoder.decode(vocabulary.spellings[token]):
            if letter.isspace():
                spaced = True
                continue
            if spaced or (UNSPACED_LETTER.match(letter) and unicodedata.category(letter)[0] != "M"):
                if words:  # A transducer may emit several words in one frame.
                    words[-1].end = max(words[-1].start, min(words[-1].end, start))
                words.append(Word("", start, end, sure, spaced))
            word, spaced = words[-1], False
            word.text, word.end, word.confidence = word.text + letter, end, min(word.confidence, sure)
    return words


def as_text(words: Iterable[Word]) -> str:
    return "".join(" " * word.spaced + word.text for word in words).lstrip()


def as_ctm(id: str, words: Iterable[Word]) -> str:
    """Spaces separate its fields, so the id's become underscores."""
    id = "_".join(id.split())
    return "".join(f"{id} 1 {w.start:.2f} {w.end - w.start:.2f} {w.text} {w.confidence:.3f}\n" for w in words)
