"""ELAN's .eaf, which is XML."""

import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from earful.errors import UserError
from earful.prepare.readers.timed.cues import Cue, Tier, checked, kind_and_speaker, lines_of
from earful.text.files import TextReader

_LINE = " line"  # An attribute that we add. No name in XML has a space.


class _Stretch(NamedTuple):
    """An annotation with time slots, and a tier's words for it."""

    annotation: Element
    words: list[str]
    line: int


class ElanFile:
    def __init__(self, path: Path, reader: TextReader) -> None:
        self.path = path
        self.root = _parse(path, reader)
        self._slots = {
            slot.get("TIME_SLOT_ID"): self._seconds(slot, "TIME_VALUE")
            for slot in self.root.iter("TIME_SLOT")
        }
        self._annotations = {each.get("ANNOTATION_ID"): each for each in self.root.iterfind("TIER/*/*")}
        self._timed: dict[Element, Element] = {}
        # By the name of each recording that it links, the time in that at which the annotations begin.
        self.origins: dict[str, float] = {}
        for media in self.root.iter("MEDIA_DESCRIPTOR"):
            url = unquote(media.get("RELATIVE_MEDIA_URL") or media.get("MEDIA_URL", ""))
            self.origins[re.split(r"[/\\]", url)[-1]] = self._seconds(media, "TIME_ORIGIN") or 0.0

    def tiers(self, audio: str) -> list[Tier]:
        """With times in this recording, which may be a converted copy of one that is linked."""
        same_stem = (time for name, time in self.origins.items() if Path(name).stem == Path(audio).stem)
        origin = self.origins.get(Path(audio).name, next(same_stem, None))
        if origin is None and len(set(self.origins.values())) > 1:
            raise UserError(
                f"{self.path} links recordings that begin at different times, and {audio} is none of them. "
                "Give it the name of the linked one."
            )
        origin = max(self.origins.values(), default=0.0) if origin is None else origin
        return [self._tier(element, origin) for element in self.root.iterfind("TIER")]

    def _tier(self, element: Element, origin: float) -> Tier:
        name = element.get("TIER_ID", "").strip()
        kind, speaker = kind_and_speaker(name)
        participant = element.get("PARTICIPANT", "").strip()
        if participant and not speaker:  # As in Anna_words, or just Anna.
            rest = re.sub(rf"(?<![^\W_]){re.escape(participant)}(?![^\W_])", "", name).strip(" _-.:()")
            kind = rest or element.get("LINGUISTIC_TYPE_REF", name)
        tier = Tier(name=name, kind=kind)
        # The slots inside a subdivided annotation may have no times. Its parts then make one cue.
        words: list[str] = []
        start = last_slot = None
        line = 0
        for stretch in self._stretches(element):
            first, last = (stretch.annotation.get(f"TIME_SLOT_REF{n}") for n in (1, 2))
            if first not in self._slots or last not in self._slots:
                raise UserError(f"{self.path}, line {stretch.line}: its time slot does not exist.")
            if not words or first != last_slot:
                tier.untimed += [line] if any(words) else []
                words, start, line = [], self._slots[first], stretch.line
            words += stretch.words
            last_slot, end = last, self._slots[last]
            if start is not None and end is not None:
                text = " ".join(words).strip() or None  # Speech that is marked, and yet to be transcribed.
                times = max(0.0, start + origin), max(0.0, end + origin)
                tier.cues.append(checked(Cue(*times, text, line, participant or speaker), self.path))
                words = []
            elif end is not None:
                last_slot = None
        tier.untimed += [line] if any(words) else []
        return tier

    def _stretches(self, tier: Element) -> list[_Stretch]:
        by_timed: dict[Element, list[Element]] = defaultdict(list)
        for annotation in tier.iterfind("*/*"):
            by_timed[self._timed_ancestor(annotation)].append(annotation)
        return [
            _Stretch(timed, [each.findtext("*", "").strip() for each in own], int(own[0].attrib[_LINE]))
            for timed, own in by_timed.items()
        ]

    def _timed_ancestor(self, annotation: Element) -> Element:
        """An annotation on a dependent tier has the times of the one that it refers to."""
        passed = set()
        while annotation.tag == "REF_ANNOTATION" and annotation not in self._timed:
            passed.add(annotation)
            parent = self._annotations.get(annotation.get("ANNOTATION_REF"))
            if parent is None or parent in passed:
                line = annotation.attrib[_LINE]
                raise UserError(f"{self.path}, line {line}: it refers to no annotation with times.")
            annotation = parent
        timed = self._timed.get(annotation, annotation)
        self._timed |= dict.fromkeys(passed, timed)
        return timed

    def _seconds(self, element: Element, name: str) -> float | None:
        value = element.get(name, "").strip()
        if value and not re.fullmatch(r"-?\d{1,12}(\.\d+)?", value):
            line = element.attrib[_LINE]
            raise UserError(f"{self.path}, line {line}: {value[:40]!r} is not a time in milliseconds.")
        return float(value) / 1000 if value else None


def _parse(path: Path, reader: TextReader) -> Element:
    parser = expat.ParserCreate()
    builder = TreeBuilder()

    def start(tag: str, attributes: dict[str, str]) -> None:
        builder.start(tag, attributes | {_LINE: str(parser.CurrentLineNumber + blank_lines)})

    def refuse_doctype(*_: object) -> None:
        """Its entities could expand without bound."""
        raise UserError(f"{path} has a DOCTYPE, which ELAN never writes. Save it from ELAN.")

    parser.buffer_text = True
    parser.StartElementHandler = start
    parser.EndElementHandler = builder.end
    parser.CharacterDataHandler = builder.data
    parser.StartDoctypeDeclHandler = refuse_doctype
    text = "\n".join(line for _, line in lines_of(path, reader))
    blank_lines = text.count("\n", 0, len(text) - len(text.lstrip()))
    try:
        parser.Parse(text.lstrip(), True)
    except expat.ExpatError as error:
        cause = expat.ErrorString(error.code)
        raise UserError(f"{path}, line {error.lineno + blank_lines} is not XML ({cause}).") from None
    root = builder.close()
    if root.tag != "ANNOTATION_DOCUMENT":
        raise UserError(f"{path} is not an ELAN file: it begins with <{root.tag[:40]}>.")
    return root
