"""What a folder of manifests says about its corpus, gathered in one pass."""

import heapq
import logging
from array import array
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from itertools import chain, count
from pathlib import Path
from typing import Any, NamedTuple

from earful.audio.reading import Clip
from earful.data.fingerprints import clip_of
from earful.data.index import key_of
from earful.data.manifest import CLIPS, LONG, Cut, Transcribed, name_parts, parse_cuts, read_manifest
from earful.data.split_rule import is_split, kind_of, split_named
from earful.errors import UserError
from earful.prepare.ledger import Ledger, Notes
from earful.prepare.manifests import SUBSET_HOURS
from earful.runtime.console import with_progress

logger = logging.getLogger(__name__)

MEASURED = 150  # Cuts whose audio is read for an estimate.
_CANDIDATES = 10  # Of a kind, for the few clips that are played. Some files may be gone.
UNSPLIT = "no split"


class Excerpt(NamedTuple):
    clip: Clip
    name: str = ""  # A cut's id.
    text: str = ""


class Draw:
    """A seeded sample in proportion to duration, of bounded size: Duffield's priority sampling."""

    def __init__(self, size: int = _CANDIDATES) -> None:
        self._size = size
        self._heap: list[tuple[float, int, Excerpt]] = []  # One more than the sample, the lowest first.
        self._order = count()

    def add(self, excerpt: Excerpt) -> None:
        clip = excerpt.clip
        seed = key_of(f"{excerpt.name or clip.path.rpartition('/')[2]} {clip.start}")
        entry = clip.samples / ((seed + 2**63 + 1) / 2**64), next(self._order), excerpt
        (heapq.heappush if len(self._heap) <= self._size else heapq.heappushpop)(self._heap, entry)

    def weighted(self) -> list[tuple[Excerpt, float]]:
        """Each with the samples of audio that it stands for. Sums of those are unbiased."""
        ranked = sorted(self._heap, reverse=True)
        floor = ranked.pop()[0] if len(ranked) > self._size else 0
        return [(excerpt, max(excerpt.clip.samples, floor)) for _, _, excerpt in ranked]


@dataclass(slots=True)
class Tally:
    """Of some cuts. Amounts of audio are in samples."""

    cuts: int = 0
    samples: int = 0
    transcribed: int = 0  # By a person.
    automatic: int = 0

    def add(self, cut: Cut) -> None:
        self.cuts += 1
        self.samples += cut.samples
        self.transcribed += cut.samples * (cut.transcript == Transcribed.YES)
        self.automatic += cut.samples * (cut.transcript == Transcribed.AUTOMATIC)

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(*(getattr(self, name) + getattr(other, name) for name in self.__dataclass_fields__))


Tallies = dict[str, Tally]


def _tallies() -> Any:
    return field(default_factory=lambda: defaultdict(Tally))


@dataclass
class Survey:
    """Only `manifests` counts a cut each time that it is listed."""

    manifests: Tallies = _tallies()
    splits: Tallies = _tallies()  # train, dev, test and `UNSPLIT`
    speakers: Tallies = _tallies()  # The name is empty where it is unknown, as in `languages`.
    languages: Tallies = _tallies()
    speakers_of: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))  # By split.
    lengths: "array[int]" = field(default_factory=lambda: array("q"))
    measured: Draw = field(default_factory=lambda: Draw(MEASURED))
    kept: dict[str, Draw] = field(default_factory=lambda: defaultdict(Draw))  # By split.
    automatic: Draw = field(default_factory=Draw)
    # By the reason: samples, and stretches.
    left_out: Counter[str] = field(default_factory=Counter)
    stretches: Counter[str] = field(default_factory=Counter)
    dropped: dict[str, Draw] = field(default_factory=lambda: defaultdict(Draw))
    rejected: Notes = ()
    repaired: Notes = ()
    has_ledger: bool = False
    problems: list[str] = field(default_factory=list)

    def add(self, cut: Cut, split: str) -> None:
        for tally in (self.splits[split], self.speakers[cut.speaker], self.languages[cut.language]):
            tally.add(cut)
        if cut.speaker:
            self.speakers_of[split].add(cut.speaker)
        self.lengths.append(cut.samples)
        self.measured.add(_excerpt(cut))
        self.kept[split].add(_excerpt(cut))

    def note(self, problem: str) -> None:
        logger.warning("%s", problem)
        self.problems.append(problem)


def _excerpt(cut: Cut) -> Excerpt:
    return Excerpt(clip_of(cut), cut.id, cut.text)


def survey_corpus(manifests: list[Path]) -> Survey:
    """They lie in one folder. What cannot be read is noted, and the rest is still counted."""
    survey = Survey()
    counted = [path for path in manifests if not _is_derived(path)] or manifests
    seen: set[int] = set()
    for manifest in with_progress(manifests, "Reading", len(manifests), "manifests"):
        _read(manifest, survey, seen if manifest in counted else None)
    if not survey.lengths:
        raise UserError(f"The manifests in {manifests[0].parent} have no cut that can be read.")
    try:
        ledgers = Ledger.all_in(manifests[0].parent)
    except UserError as error:
        survey.note(str(error))
        return survey
    survey.has_ledger = bool(ledgers)
    survey.rejected = [note for ledger in ledgers for note in ledger.rejected]
    survey.repaired = [note for ledger in ledgers for note in ledger.repaired]
    for stretch in chain.from_iterable(ledger.left_out for ledger in ledgers):
        survey.left_out[stretch.reason] += stretch.samples
        survey.stretches[stretch.reason] += 1
        clip = Clip(stretch.path, stretch.samples, stretch.start, stretch.channel)
        survey.dropped[stretch.reason].add(Excerpt(clip))
    return survey


def _is_derived(manifest: Path) -> bool:
    """Other manifests have its audio, perhaps cut in another way."""
    split = name_parts(manifest)[1]
    return split.startswith((LONG, CLIPS)) or split in SUBSET_HOURS


def _read(manifest: Path, survey: Survey, seen: set[int] | None) -> None:
    """`seen` has the hashes of the audio that is in the totals. Without it, this manifest adds none."""
    named = split_named(name_parts(manifest)[1].removeprefix(LONG).removeprefix(CLIPS), expected=True)
    split = kind_of(named) if is_split(named) else UNSPLIT
    refused = Counter[str]()  # By the first reason alone, since each names its cut.

    def parse(fields: dict[str, Any]) -> list[Cut]:
        try:
            return parse_cuts(fields)
        except UserError as error:
            refused[next(iter(refused), str(error))] += 1
            return []

    tally = survey.manifests[manifest.name]
    try:
        for cut in chain.from_iterable(read_manifest(manifest, parse)):
            tally.add(cut)
            if cut.transcript == Transcribed.AUTOMATIC:
                survey.automatic.add(_excerpt(cut))
            if seen is not None and (audio := hash((split, clip_of(cut)))) not in seen:
                seen.add(audio)
                survey.add(cut, split)
    except UserError as error:
        survey.note(str(error))
    for reason, cuts in refused.items():
        survey.note(f"{cuts:,} cuts of {manifest.name} are not counted. Of the first: {reason}")
