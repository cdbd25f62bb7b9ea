"""From the cues of one channel to clips with their words, and to the stretches of audio between those."""

import math
import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, pairwise
from statistics import median
from typing import NamedTuple

from earful.data.splits import LONGEST_UNCUT
from earful.prepare.corpus import SHORTEST_STRETCH, clean_text
from earful.prepare.readers.timed.cues import SLIGHT_OVERLAP, TOOL_LABEL, Cue, has_words, joined
from earful.text.rule import TAG

OVERLAPS = "its words are left out, as other speech overlaps them"
INCOMPLETE = "its words are left out, as the transcript marks some as missing"
TOO_FEW = "its words are left out, as they are far too few for its length"

_SHORTEST, _LONGEST = 5.0, 15.0  # Seconds of a joined clip. Pretraining crops beyond 15.6 s.
_LONGEST_GAP = 1.0  # Seconds. A longer one may hold words that no cue has.
_PADDING = 0.2  # Seconds around a joined clip, since times may cut into its first or last word.
_LONGEST_WORD = 1.0  # Seconds: the median in a tier of single words.
_SLOWEST = 1.0  # Characters a second. A long cue with fewer is the title of a chapter, or has a wrong time.
_MAIN_SPEAKER = 0.8  # The share of a cue's speech.
_SENTENCE_END = re.compile(r"""(?<!\.\.)[.?!。？！।؟۔።]["'”’»」)]{0,3}$""")  # noqa: RUF001
_PAUSES = ("sil", "sp", "SIL")  # As aligners write them.
_UNKNOWN_WORDS = ("<unk>", "spn", "xxx", "[unk]")


class Turn(NamedTuple):
    start: float
    end: float
    speaker: str | None
    is_overlap: bool = False


class Clips(NamedTuple):
    segments: list[Cue]  # With their words or, where only a speaker is known, without.
    uncovered: list[tuple[float, float]]  # The last one ends at infinity.
    left_out: dict[int, str]  # By line, why its words are in no clip.


def clips_of(cues: Iterable[Cue], diarised: Iterable[Cue], are_subtitles: bool) -> Clips:
    """`diarised` are the turns of an RTTM file. Segments that someone has drawn stay as they are."""
    cues = _speech(cues)
    joins = are_subtitles or _are_words(cues)
    if not joins:  # Someone may have typed over some of a tool's labels.
        cues = [cue for cue in cues if cue.text != "silent"]
        cues = [cue._replace(text=None) if TOOL_LABEL.fullmatch(cue.text or "") else cue for cue in cues]
    left_out = {cue.line: INCOMPLETE for cue in cues if are_subtitles and cue.text is None}
    for place, cue in enumerate(cues):
        if cue.text and cue.end - cue.start > max(LONGEST_UNCUT, len(cue.text) / _SLOWEST):
            cues[place] = cue._replace(text=None)
            left_out[cue.line] = TOO_FEW
    turns = _turns(diarised)
    overlapped = _overlapped(cues)
    for place, cue in enumerate(cues):
        if cue.text and place not in overlapped:
            cues[place] = _with_speaker(cue, turns)
        if cue.text and (place in overlapped or cues[place].text is None):
            cues[place] = cue._replace(text=None)
            left_out[cue.line] = OVERLAPS
    if joins:
        cues = _padded([_joined(clip) for run in _runs(cues) for clip in _cut(run)])
    segments = [cue for cue in cues if cue.text]
    segments += _untranscribed_turns(list(_gaps(segments)), turns)
    segments.sort(key=lambda cue: cue.start)
    return Clips(segments, list(_gaps(segments)), left_out)


def _speech(cues: Iterable[Cue]) -> list[Cue]:
    """In order, once each, and without pauses and noises."""
    speech = {}
    for cue in cues:
        text = clean_text(cue.text)
        if cue.text is None or (text and text.lower() in _UNKNOWN_WORDS):
            text = None
        elif not text or text in _PAUSES or not has_words(TAG.sub("", text)):
            continue
        speech[cue.start, cue.end, text, cue.speaker] = cue._replace(text=text)
    return sorted(speech.values(), key=lambda cue: cue.start)


def _are_words(cues: Sequence[Cue]) -> bool:
    said = [cue for cue in cues if cue.text]
    single = sum(" " not in cue.text for cue in cues if cue.text)
    return single > 0.9 * len(said) and median(cue.end - cue.start for cue in said) < _LONGEST_WORD


def _is_much(overlap: float, cue: Cue) -> bool:
    return overlap > min(SLIGHT_OVERLAP, (cue.end - cue.start) / 2) + 1e-6


def _overlapped(cues: Sequence[Cue]) -> set[int]:
    found = set()
    longest = 0  # Of the cues so far, the one that ends last.
    for place, cue in enumerate(cues[1:], 1):
        earlier = cues[longest]
        overlap = min(cue.end, earlier.end) - cue.start
        if _is_much(overlap, cue) or (
            overlap > 0 and _is_much(overlap, earlier) and cue.speaker != earlier.speaker
        ):
            found |= {place, longest}
        if cue.end > earlier.end:
            longest = place
    return found


def _turns(diarised: Iterable[Cue]) -> list[Turn]:
    """In order, and without overlaps: where several speak is a turn of its own."""
    changes = [
        (time, step, cue.speaker) for cue in diarised for time, step in ((cue.start, 1), (cue.end, -1))
    ]
    changes.sort(key=lambda change: change[0])
    speaking: Counter[str | None] = Counter()
    turns = []
    for (start, step, speaker), (end, _, _) in pairwise(changes):
        speaking[speaker] += step
        if not speaking[speaker]:
            del speaking[speaker]
        if speaking and end > start:
            is_overlap = len(speaking) > 1
            turns.append(Turn(start, end, None if is_overlap else next(iter(speaking)), is_overlap))
    return turns


def _within(start: float, end: float, turns: Sequence[Turn]) -> Iterator[Turn]:
    for place in range(bisect_right(turns, start, key=lambda turn: turn.end), len(turns)):
        turn = turns[place]
        if turn.start >= end:
            return
        yield turn._replace(start=max(start, turn.start), end=min(end, turn.end))


def _with_speaker(cue: Cue, turns: Sequence[Turn]) -> Cue:
    """Without its words, if several speak at once in it."""
    seconds: dict[str | None, float] = {}
    overlap = 0.0
    for turn in _within(cue.start, cue.end, turns):
        if turn.is_overlap:
            overlap += turn.end - turn.start
        else:
            seconds[turn.speaker] = seconds.get(turn.speaker, 0.0) + turn.end - turn.start
    if _is_much(overlap, cue):
        return cue._replace(text=None)
    if cue.speaker or cue.is_dialogue or not seconds:
        return cue
    main = max(seconds, key=seconds.__getitem__)
    if seconds[main] < _MAIN_SPEAKER * sum(seconds.values()):
        return cue._replace(is_dialogue=True)
    return cue._replace(speaker=main)


def _runs(cues: Sequence[Cue]) -> list[list[Cue]]:
    """The cues that may share a clip."""
    runs: list[list[Cue]] = []
    for place, cue in enumerate(cues):
        last = cues[place - 1]
        is_same_turn = cue.speaker == last.speaker and not (
            cue.begins_turn or cue.is_dialogue or last.is_dialogue
        )
        if place and is_same_turn and cue.text and last.text and cue.start - last.end <= _LONGEST_GAP:
            runs[-1].append(cue)
        else:
            runs.append([cue])
    return runs


def _cut(run: list[Cue]) -> Iterator[list[Cue]]:
    """At the end of a sentence if there is one, and then at the longest pause."""

    def merit(place: int) -> tuple[bool, bool, bool, float, int]:
        before, after = run[place - 1], run[place]
        return (
            before.end - run[first].start >= _SHORTEST,
            run[-1].end - after.start >= SHORTEST_STRETCH,
            bool(_SENTENCE_END.search((before.text or "")[-8:])),
            round(after.start - before.end, 1),
            place,
        )

    first = 0
    while first < len(run):
        beyond = first + 1
        while beyond < len(run) and run[beyond].end - run[first].start <= _LONGEST - 2 * _PADDING:
            beyond += 1
        if beyond < len(run):
            is_short = run[beyond - 1].end - run[first].start < _SHORTEST
            beyond = beyond if is_short else max(range(first + 1, beyond + 1), key=merit)
        yield run[first:beyond]
        first = beyond


def _joined(cues: list[Cue]) -> Cue:
    text = joined([cue.text or "" for cue in cues])
    return cues[0]._replace(end=max(cue.end for cue in cues), text=text or None)


def _padded(clips: list[Cue]) -> list[Cue]:
    """Never into other speech. The last keeps its end, which may be that of the recording."""
    padded = []
    reached = -math.inf
    for clip, after in zip(clips, [*clips[1:], *clips[-1:]], strict=True):
        gaps = clip.start - reached, after.start - clip.end
        early, late = (min(_PADDING, max(0.0, gap / 2)) for gap in gaps)
        padded.append(
            clip._replace(start=max(0.0, round(clip.start - early, 3)), end=round(clip.end + late, 3))
        )
        reached = max(reached, clip.end)
    return padded


def _gaps(segments: Iterable[Cue]) -> Iterator[tuple[float, float]]:
    reached = 0.0
    for segment in segments:
        if segment.start - reached >= SHORTEST_STRETCH:
            yield reached, segment.start
        reached = max(reached, segment.end)
    yield reached, math.inf


def _untranscribed_turns(gaps: Iterable[tuple[float, float]], turns: Sequence[Turn]) -> Iterator[Cue]:
    for gap in gaps:
        for speaker, own in groupby(_within(*gap, turns), key=lambda turn: turn.speaker):
            spans: list[list[float]] = []
            for turn in own if speaker else ():
                if spans and turn.start - spans[-1][1] <= _LONGEST_GAP:
                    spans[-1][1] = turn.end
                else:
                    spans.append([turn.start, turn.end])
            yield from (
                Cue(start, end, None, 0, speaker) for start, end in spans if end - start >= SHORTEST_STRETCH
            )
