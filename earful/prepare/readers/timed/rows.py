"""The formats with one cue on each line: Audacity's labels, and NIST's STM and RTTM."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from earful.errors import UserError
from earful.prepare.readers.columns import TimeParser
from earful.prepare.readers.lists import at_line
from earful.prepare.readers.timed.cues import Cue, Tier, checked, lines_of
from earful.text.files import TextReader
from earful.text.rule import is_ignored

_TIME = r' *"?(\d{1,6}(?:[.,]\d+)?(?:[eE][-+]?\d\d?)?)"? *'
_LABEL = re.compile(rf"{_TIME}\t{_TIME}(?:\t(.*))?")
_QUOTED = re.compile(r'"((?:[^"]++|"")*+)"')  # As a spreadsheet saves a cell.
_STM_LABELS = re.compile(r"^<[^<>]*>\s*")
# TED-LIUM's pronunciation numbers as in the(2), its noises as in {COUGH}, and the id that ends its lines.
_NO_WORDS = re.compile(r"(?<=\S)\(\d\)|\{[A-Z]+\}|<sil>|\([^\s()]{1,99}-\d+\.\d+-[^\s()]{1,99}\)$")
_ALTERNATIVES = re.compile(r"\{([^{}/]{0,200})/[^{}]{0,200}\}")  # As in { it's / it is }. @ is no word.
_RTTM_TYPE = re.compile(r"[A-Z][A-Z_/-]+")


def read_labels(path: Path, lines: Sequence[tuple[int, str]]) -> Tier | None:
    """`None` if these lines, none of which is blank, are not Audacity's labels."""
    first = _LABEL.fullmatch(lines[0][1]) if lines else None
    if not first or (len(lines) == 1 and (first[1] + first[2]).isdecimal()):  # TIMIT's count samples.
        return None
    cues = []
    for number, line in lines:
        if line.startswith("\\"):  # The frequencies of the label above.
            continue
        label = _LABEL.fullmatch(line)
        if not label:
            raise UserError(f"{path}, line {number}: expected a start, an end and words, with tabs between.")
        start, end = (float(time.replace(",", ".")) for time in label.groups()[:2])
        text = (label[3] or "").strip()
        if quoted := _QUOTED.fullmatch(text):
            text = quoted[1].replace('""', '"')
        cues.append(checked(Cue(start, end, text or None, number), path))
    return Tier(cues)


def read_stm(path: Path, reader: TextReader) -> dict[str, list[Cue]]:
    """By the names of the recordings."""
    rows = list(_rows(path, reader, 5))
    parse = TimeParser(time for _, fields in rows for time in fields[3:5])
    cues = defaultdict(list)
    for number, fields in rows:
        with at_line(path, number):
            if len(fields) < 5:
                raise UserError("expected a recording, a channel, a speaker, a start, an end and words.")
            start, end = map(parse, fields[3:5])
        text = _NO_WORDS.sub("", _STM_LABELS.sub("", "".join(fields[5:]).strip()))
        text = _ALTERNATIVES.sub(lambda found: found[1].replace("@", ""), text)
        cue = Cue(start, end, "" if is_ignored(text) else text, number, fields[2], fields[1])
        cues[fields[0]].append(checked(cue, path))
    return cues


def read_rttm(path: Path, reader: TextReader) -> dict[str, list[Cue]]:
    """The speakers' turns, by the names of the recordings."""
    rows = list(_rows(path, reader, 8))
    parse = TimeParser(time for _, fields in rows for time in fields[3:5])
    cues = defaultdict(list)
    for number, fields in rows:
        with at_line(path, number):
            if len(fields) < 8 or not _RTTM_TYPE.fullmatch(fields[0].upper()):
                raise UserError(
                    "expected SPEAKER, a recording, a channel, a start, a duration, <NA> twice and a name."
                )
            if fields[0].upper() == "SPEAKER":
                start, duration = map(parse, fields[3:5])
                speaker = None if fields[7] == "<NA>" else fields[7]
                cues[fields[1]].append(Cue(start, start + duration, None, number, speaker, fields[2]))
    return cues


def _rows(path: Path, reader: TextReader, splits: int) -> Iterator[tuple[int, list[str]]]:
    for number, line in lines_of(path, reader):
        if line.strip() and not line.lstrip().startswith((";", "#")):
            yield number, line.split(maxsplit=splits)
