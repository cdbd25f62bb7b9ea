"""From a search's tokens to words with their times, and from those to text, CTM and subtitles."""

import codecs
import html
import math
import re
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from urllib.parse import quote

from earful.objectives.recognition.greedy_search import Emission
from earful.text.rule import UNSPACED_LETTER
from earful.text.vocabulary import Vocabulary

_LONGEST_TOKEN, _LONGEST_GAP, _LONGEST_WORD = 1.0, 1.0, 5.0  # Seconds
# Spaces separate a CTM's fields, and ;; begins a comment. %XX would read as an escape.
_ACTIVE_IN_CTM = re.compile(r"\s|^;(?=;)|%(?=[0-9A-Fa-f]{2})")

_LINE, _LINES = 42, 2  # Columns, of which a Han character takes two.
_LONGEST_CUE, _PAUSE, _SHORTEST_CUE = 7.0, 0.6, 0.02  # Seconds


@dataclass
class Word:
    text: str
    start: float  # Seconds
    end: float
    confidence: float  # The probability of its least sure token.
    spaced: bool = True  # Whether a space comes before it.


@dataclass(frozen=True)
class Transcription:
    text: str
    words: list[Word]


Cue = list[list[Word]]  # One subtitle, by its lines.


class WordBuilder:
    """In a script without spaces, each character is a word. So is each part of one that a pause splits."""

    def __init__(self, vocabulary: Vocabulary, frame_rate: int) -> None:
        self.words: list[Word] = []
        self._spellings = vocabulary.spellings
        self._frame_rate = frame_rate
        self._spaced = True
        self._decoder = codecs.getincrementaldecoder("utf-8")("ignore")

    def add(self, emission: Emission) -> None:
        words, rate = self.words, self._frame_rate
        confidence = math.exp(emission.log_probability)
        start = emission.frame / rate
        frames = min(emission.frames, _LONGEST_TOKEN * rate)  # A held note can hold a token.
        end = (emission.frame + frames) / rate
        for letter in self._decoder.decode(self._spellings[emission.token]):
            if letter.isspace():
                self._spaced = True
                continue
            if (
                not self._may_go_on(start)
                or (UNSPACED_LETTER.match(letter) and unicodedata.category(letter)[0] != "M")
                or end - words[-1].start > _LONGEST_WORD
            ):
                if words:  # A transducer may emit several words in one frame.
                    words[-1].end = max(words[-1].start, min(words[-1].end, start))
                words.append(Word("", start, end, confidence, self._spaced))
            word = words[-1]
            word.text += letter
            word.end = end
            word.confidence = min(word.confidence, confidence)
            self._spaced = False

    def take_finished(self, frame: int) -> list[Word]:
        """Remove and return the words that no token from this frame on can extend."""
        count = len(self.words) - self._may_go_on(frame / self._frame_rate)
        finished, self.words = self.words[:count], self.words[count:]
        return finished

    def _may_go_on(self, start: float) -> bool:
        """Whether a letter at this time could belong to the last word."""
        return bool(self.words) and not self._spaced and start - self.words[-1].end <= _LONGEST_GAP


def words_of(emissions: Iterable[Emission], vocabulary: Vocabulary, frame_rate: int) -> list[Word]:
    builder = WordBuilder(vocabulary, frame_rate)
    for emission in emissions:
        builder.add(emission)
    return builder.words


def as_text(words: Iterable[Word]) -> str:
    return "".join(f" {word.text}" if word.spaced else word.text for word in words).lstrip()


def as_ctm(id: str, words: Iterable[Word]) -> str:
    """A space in the id is spelt %20, as in a URL, so that distinct ids stay so."""
    id = _ACTIVE_IN_CTM.sub(lambda found: quote(found[0]), id)
    return "".join(f"{id} 1 {w.start:.2f} {w.end - w.start:.2f} {w.text} {w.confidence:.3f}\n" for w in words)


def as_srt(words: list[Word]) -> str:
    return "".join(
        f"{number}\n{_times(cue, ',')}\n{_text(cue)}\n\n" for number, cue in enumerate(_cues(words), 1)
    )


def as_vtt(words: list[Word]) -> str:
    cues = (f"{_times(cue, '.')}\n{_text(cue)}\n\n" for cue in _cues(words))
    return "WEBVTT\n\n" + "".join(cues)


def _cues(words: list[Word]) -> Iterator[Cue]:
    cue: Cue = []
    for word in words:
        fits = bool(cue) and _width(as_text([*cue[-1], word])) <= _LINE
        if cue and (
            word.start - cue[-1][-1].end > _PAUSE
            or word.end - cue[0][0].start > _LONGEST_CUE
            or (len(cue) == _LINES and not fits)
        ):
            yield cue
            cue = []
        if cue and fits:
            cue[-1].append(word)
        else:
            cue.append([word])
    if cue:
        yield cue


def _width(text: str) -> int:
    return sum(
        2 if unicodedata.east_asian_width(c) in "WF" else unicodedata.category(c) != "Mn" for c in text
    )


def _text(cue: Cue) -> str:
    """Players take <i> and {\\an8} for markup, and --> for a cue's times."""
    return html.escape("\n".join(map(as_text, cue)), quote=False).replace("{\\", "&#123;\\")


def _times(cue: Cue, decimal_mark: str) -> str:
    def spelt(seconds: float) -> str:
        whole, milliseconds = divmod(round(1000 * seconds), 1000)
        return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{decimal_mark}{milliseconds:03}"

    start = cue[0][0].start
    return f"{spelt(start)} --> {spelt(max(cue[-1][-1].end, start + _SHORTEST_CUE))}"
