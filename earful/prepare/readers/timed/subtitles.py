"""SRT and WebVTT: their cues, once each, and with the spoken words alone."""

import html
import re
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from earful.errors import UserError
from earful.prepare.readers.timed.cues import SLIGHT_OVERLAP, Cue, Tier, checked, has_words, joined, lines_of
from earful.text.files import TextReader

_TIME = r"(?:(\d{1,3}):)?([0-5]?\d):([0-5]?\d)(?:[.,](\d{1,9})|:(\d{3}))?"
_TIMES = re.compile(rf"{_TIME}\s*[-–—]+\s?>\s*{_TIME}(?:\s+[\w-]+:\S+)*")
_LIKE_TIMES = re.compile(
    r"^-?\d+:\d+(:\d+[.,]\d|[.,]\d+\W+\d+:\d)|:\d[\d.,]{0,12}\s{0,9}-->|-->\s{0,9}\d+:\d"
)
_NO_CUE = re.compile(r"WEBVTT\b|NOTE\b|STYLE$|REGION$")

_VOICE = re.compile(r"<v(?:\.[^\s<>]{1,80})?\s([^<>]{1,80})>")
_BREAK = re.compile(r"<br ?/?>|\\N", re.I)
_MARKUP = re.compile(r"<rt>[^<>]{0,80}</rt>|</?[A-Za-z0-9][^<>]{0,200}>|\{(?:\\|[yY]:)[^{}]{0,200}\}")
_INVISIBLE = re.compile("[\u200e\u200f\u202a-\u202e\u2066-\u2069]")  # Marks of direction.
_MISSING_WORDS = re.compile(
    r"[\[(] ?(?:__|inaudible|unintelligible|unclear|indistinct|crosstalk|bleep)", re.I
)
# German broadcasters write * Musik *.
_SOUND = re.compile(r"\[[^][]{0,200}\](?!:)|【[^【】]{0,200}】|^\*[^*]{1,200}\*$|[♪♫♬♩]", re.M)
_SOUND_IN_CAPITALS = re.compile(r"[A-Z][A-Z ]{4,}")  # A line of its own, as the BBC writes PHONE RINGS.
_PARENTHESIS = re.compile(r"[(（][^()（）]{0,200}[)）]")  # noqa: RUF001
_TURN = re.compile(r"^[-‐–—]++(?![\d>])|>>+|(?<=[.?!] )[-–—] ")  # noqa: RUF001
_NAME = re.compile(r"\[?([^\W\d_][\w.'-]{0,30}(?: #?[\w.'-]{1,30}){0,2})\]? ?:(?: |$)")
_ANONYMOUS = re.compile(r"(Speaker|Man|Woman|Narrator|Interviewer)( #?\d+)?")

_MOST_CARRIED = 4  # Lines that a rolling caption keeps from the one before.
_TOUCHING, _FLASH = 0.1, 0.02  # Seconds. YouTube shows each finished line again for 10 ms.
_LONGEST_PAUSE_IN_TURN = 2.0  # Seconds. After more, a name that was given may no longer hold.


class _Caption(NamedTuple):
    start: float
    end: float
    line: int
    lines: list[str]


def read_subtitles(path: Path, reader: TextReader) -> Tier:
    captions = _captions(path, reader)
    has_word_times = any("><c>" in line for caption in captions for line in caption.lines)
    captions = [caption._replace(lines=_plain_lines(caption.lines)) for caption in captions]
    unrolled = _without_repeated_lines(captions)
    cues = _spoken(unrolled or captions)
    shortened = _ending_at_the_next(cues)
    return Tier(shortened or cues, is_subtitles=True, automatic=bool(has_word_times or unrolled or shortened))


def _captions(path: Path, reader: TextReader) -> list[_Caption]:
    """A line of times begins a caption. Blank lines end none, as YouTube and editors put them inside."""
    lines = [(number, line.strip()) for number, line in lines_of(path, reader)]
    is_vtt = next((line for _, line in lines if line), "").startswith("WEBVTT")
    captions: list[_Caption] = []
    in_comment = False
    expected = "" if is_vtt else "1"  # The next caption's number.
    number_line = 0  # Where that was found, until its times follow.
    for (_, before), (number, line), (_, after) in zip(
        [(0, ""), *lines], lines, [*lines[1:], (0, "")], strict=False
    ):
        if not line:
            in_comment = in_comment and not captions  # The header may have blank lines.
        elif times := _TIMES.fullmatch(line):
            start, end = _seconds(*times.groups()[:5]), _seconds(*times.groups()[5:])
            checked(Cue(start, end, None, number), path)
            captions.append(_Caption(start, end, number, []))
            in_comment, number_line = False, 0
        elif is_vtt and not before and _NO_CUE.match(line):
            in_comment = True
        elif in_comment and not _LIKE_TIMES.search(line):
            continue
        elif _LIKE_TIMES.search(line):
            raise UserError(
                f"{path}, line {number}: {line[:60]!r} is not a start and an end. Write them as in "
                "00:01:02,500 --> 00:01:04,000."
            )
        elif line.isdecimal() and len(line) < 10 and _is_number(line, expected, before, after):
            expected, number_line = str(int(line) + 1), number
        elif is_vtt and not before and _TIMES.fullmatch(after):
            continue  # The cue's id.
        elif number_line:
            raise UserError(f"{path}, line {number}: this caption has no times. Add them, or delete it.")
        elif captions:
            captions[-1].lines.append(line)
    if not captions and not is_vtt and any(line for _, line in lines):
        raise UserError(f"{path} has no line of times, such as 00:01:02,500 --> 00:01:04,000.")
    return captions


def _is_number(line: str, expected: str, before: str, after: str) -> bool:
    """Whether digits on a line of their own number the next caption, and are no words of the last."""
    return bool(_TIMES.fullmatch(after) or _LIKE_TIMES.search(after)) or (line == expected and not before)


def _seconds(*parts: str | None) -> float:
    hours, minutes, seconds, decimals, milliseconds = (part or "0" for part in parts)
    whole = 3600 * int(hours) + 60 * int(minutes) + int(seconds)
    return round(whole + float(f"0.{decimals}") + int(milliseconds) / 1000, 6)


def _plain_lines(lines: list[str]) -> list[str]:
    """Entities are read after the markup, so that &lt;i&gt; is text. A voice becomes `>> NUL name NUL`."""
    text = _VOICE.sub("\n>> \0\\1\0", _BREAK.sub("\n", "\n".join(lines)))
    text = _INVISIBLE.sub("", html.unescape(_MARKUP.sub("", text).replace("\\h", " ")))
    return [" ".join(line.split()) for line in text.split("\n") if line.strip()]


def _without_repeated_lines(captions: list[_Caption]) -> list[_Caption] | None:
    """Rolling captions begin with the last lines of the one before. `None` if these do not roll."""
    kept = captions[:1]
    repeats = flashes = 0
    for before, caption in pairwise(captions):
        counts = range(min(len(before.lines), _MOST_CARRIED), 0, -1)
        carried = next((n for n in counts if before.lines[-n:] == caption.lines[:n]), 0)
        if not carried or abs(caption.start - before.end) > _TOUCHING:
            kept.append(caption)
            continue
        repeats += 1
        flashes += caption.end - caption.start < _FLASH
        if caption.lines[carried:]:
            kept.append(caption._replace(lines=caption.lines[carried:]))
        else:
            kept[-1] = kept[-1]._replace(end=caption.end)
    return kept if (flashes or repeats > 2) and 4 * repeats >= len(captions) else None


def _ending_at_the_next(cues: list[Cue]) -> list[Cue] | None:
    """YouTube's other way to roll shows each line until the next one ends. `None` if these do not."""
    pairs = list(pairwise(cues))
    overlaps = sum(a.start < b.start < a.end - SLIGHT_OVERLAP and a.speaker == b.speaker for a, b in pairs)
    if overlaps < 2 or 2 * overlaps <= len(pairs):
        return None
    return [a._replace(end=b.start) if a.start < b.start < a.end else a for a, b in pairs] + cues[-1:]


def _spoken(captions: list[_Caption]) -> list[Cue]:
    turns = [_turns(caption.lines) for caption in captions]
    texts = [text for caption in turns for text in caption if text]
    in_capitals = 2 * sum(map(str.isupper, texts)) > len(texts)
    names = [found for caption in turns if (found := _NAME.match(caption[0])) and found[1][0].isupper()]
    mostly_named = len(names) > 1 and 2 * len(names) > len(captions)  # As Zoom writes them.
    # Other tools name the speaker only where a turn begins, and so in the first caption.
    first = _NAME.match(texts[0]) if texts else None
    turns_named = first and sum(found[1] == first[1] for found in names) > 1

    def is_name(words: str) -> bool:
        if words.isupper() or _ANONYMOUS.fullmatch(words):
            return True
        return words[0].isupper() if mostly_named else bool(turns_named) and words.istitle()

    def name_and_words(text: str, is_marked: bool) -> tuple[str | None, str]:
        if text.startswith("\0"):
            name, _, words = text[1:].partition("\0")
            return name.strip(), words
        found = _NAME.match(text)
        if not found or not is_name(found[1]):
            return None, text
        if in_capitals and " " in found[1] and not (is_marked or mostly_named):
            return None, text  # HERE IS THE THING: ...
        return found[1], text[found.end() :]

    cues: list[Cue] = []
    speaker = None
    begins_turn = False  # It outlasts a caption without words.
    for caption, parts in zip(captions, turns, strict=True):
        if cues and caption.start - cues[-1].end > _LONGEST_PAUSE_IN_TURN:
            speaker = None
        said: list[str] = []
        is_dialogue = False
        for number, part in enumerate(parts):
            is_shouted = part.isupper() and part.endswith(tuple("!?.,"))
            for place, line in enumerate(part.split("\n")):
                is_marked = bool(number and not place)
                name, words = name_and_words(line.strip(), is_marked)
                if (name or is_marked) and not (name and name == speaker):
                    speaker = name
                    is_dialogue |= bool(said)
                    begins_turn = True
                if not (in_capitals or is_shouted or name) and _SOUND_IN_CAPITALS.fullmatch(words):
                    continue
                if has_words(words) or (said and words.strip()):
                    said.append(" ".join(words.replace("\0", " ").split()))
        is_incomplete = any(map(_MISSING_WORDS.search, caption.lines))
        if said or is_incomplete:
            text = None if is_incomplete else joined(said)
            own = None if is_dialogue else speaker
            cues.append(
                Cue(caption.start, caption.end, text, caption.line, own, "", begins_turn, is_dialogue)
            )
            begins_turn = False
    return cues


def _turns(lines: list[str]) -> list[str]:
    """A caption without its sounds, split at each mark of a new speaker. The first part may be empty."""
    text = _SOUND.sub("", "\n".join(lines))
    text = _PARENTHESIS.sub(_unless_a_sound, text)
    return "\n".join(_TURN.sub("\1", line.strip()) for line in text.split("\n")).split("\1")


def _unless_a_sound(found: re.Match[str]) -> str:
    """Words in parentheses are spoken only in the middle of a sentence."""
    before = found.string[max(0, found.start() - 40) : found.start()].rstrip(" ")
    is_after_name = before.rpartition("\n")[2].isupper() and found.string.startswith(":", found.end())
    in_sentence = before[-1:].isalnum() or before.endswith(",")
    return found[0] if in_sentence and not (found[0].isupper() or is_after_name) else ""
