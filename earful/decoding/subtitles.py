"""SubRip and WebVTT."""

import html
import unicodedata
from collections.abc import Iterator

from earful.decoding.words import Word, as_text

_LINE, _LINES = 42, 2  # Columns, of which a Han character takes two.
_LONGEST_CUE, _PAUSE, _SHORTEST_CUE = 7.0, 0.6, 0.02  # Seconds

Cue = list[list[Word]]  # Its lines.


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
