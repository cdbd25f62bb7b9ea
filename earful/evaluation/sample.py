"""The bounded sample of audio that is probed, and which measures it allows."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np

from earful.audio.reading import Clip
from earful.batch import FRAME_HOP, FRAME_RATE, FRAME_WINDOW, SAMPLE_RATE
from earful.data.cuts import CutTable, describe_duration, read_cuts
from earful.errors import UserError
from earful.evaluation.abx import AbxTask
from earful.evaluation.phones import Alignments, phones_of_frames, read_alignments
from earful.io.identity import digest_of
from earful.objectives.recognition.ctc import frames_needed
from earful.text.rule import TextRule, is_ignored

CLUSTERS = 100  # Of the k-means that PNMI and cluster use are measured on.
LONGEST_CUT = 60  # Seconds. CTC's cost grows with the square.
_LEAST_AUDIO, _LEAST_HELD_OUT = 20, 5  # Seconds
LEAST_TRANSCRIBED = 8 * 60  # Seconds: ten minutes, give or take a few cuts.
_SPEAKERS_AT_ONCE = 20  # Of thousands, a plain sample would have one cut each.
_HELD_OUT, _MOST_HELD_OUT = 0.25, 0.4
_FRAMES_PER_CELL = 2  # Of phones × clusters. With fewer, chance alone gives a high PNMI.

Example = TypeVar("Example")


class Split(NamedTuple):
    """Rows of the sample."""

    train: list[int]
    test: list[int]

    def examples(self, of_row: Callable[[int], Example]) -> tuple[list[Example], list[Example]]:
        return list(map(of_row, self.train)), list(map(of_row, self.test))


@dataclass
class Sample:
    cuts: CutTable
    alignments: Alignments
    notes: list[str] = field(default_factory=list)  # Why a measure is missing, or weaker than usual.

    @classmethod
    def read(cls, manifests: Sequence[Path], phones: Path | None, seconds: float) -> Self:
        cuts = read_cuts(manifests)
        return cls.of(cuts, read_alignments(phones, cuts) if phones else {}, seconds)

    @classmethod
    def of(cls, cuts: CutTable, alignments: Alignments, seconds: float) -> Self:
        """It has `seconds` of the aligned cuts, and of the transcribed ones, as far as there are any."""
        cuts = cuts.take(_order(cuts))
        aligned = np.array([id in alignments for id in cuts.ids]) if alignments else np.zeros(len(cuts), bool)
        transcribed = cuts.scorable & (cuts.samples <= LONGEST_CUT * SAMPLE_RATE)
        lengths = cuts.samples.clip(max=LONGEST_CUT * SAMPLE_RATE)
        taken = np.zeros(len(cuts), bool)
        for pool in (aligned & transcribed, aligned, transcribed, ~taken):
            rows = np.flatnonzero(pool & ~taken & (lengths >= SAMPLE_RATE // 10))
            rows = rows[_order(cuts.take(rows))]  # The few aligned speakers must take turns too.
            wanted = seconds * SAMPLE_RATE - lengths[pool & taken].sum()
            taken[rows[lengths[rows].cumsum() - lengths[rows] < wanted]] = True
        total = lengths[taken].sum() / SAMPLE_RATE
        if total < _LEAST_AUDIO:
            raise UserError(
                f"Probing needs {_LEAST_AUDIO} s of audio, and has {total:.0f} s. Give it more cuts."
            )
        # Similar lengths share a batch.
        return cls(cuts.take(np.flatnonzero(taken)[np.argsort(-lengths[taken], kind="stable")]), alignments)

    def __post_init__(self) -> None:
        self.samples = self.cuts.samples.clip(max=LONGEST_CUT * SAMPLE_RATE)
        self.frames = (self.samples - FRAME_WINDOW) // FRAME_HOP + 1
        self.speakers = list(self.cuts.speakers)
        self.speaker_split = self._split_within_speakers()

        room = np.where(self.samples == self.cuts.samples, self.frames, 0)
        pairs = zip(self.cuts.texts, self.cuts.automatic, strict=True)
        references = ["" if automatic else text for text, automatic in pairs]
        rule = TextRule.for_texts(references)
        texts = ("" if is_ignored(text) else rule(text) for text in references)
        self.texts = [
            text if frames_needed([*map(ord, text + " ")]) <= frames else ""
            for text, frames in zip(texts, room, strict=True)
        ]
        self.text_split = self._split_texts(any(references))

        self.segments = [sorted(self.alignments.get(id, [])) for id in self.cuts.ids]
        names = sorted({phone for segments in self.segments for _, _, phone in segments})
        # Each frame's phone, as a number; -1 where there is none.
        self.phones = [
            phones_of_frames(*row, FRAME_RATE, names) for row in zip(self.segments, self.frames, strict=True)
        ]
        self.has_phones = bool(self.alignments) and self._has_enough_phones()
        aligned = [row for row, phones in enumerate(self.phones) if (phones >= 0).any()]
        self.phone_split = self._hold_out(aligned, "phone accuracy") if self.has_phones else None
        self.abx = self._abx_task() if self.has_phones else None

    def clips(self) -> Iterator[Clip]:
        return (
            replace(self.cuts.clip(row), samples=int(samples)) for row, samples in enumerate(self.samples)
        )

    @cached_property
    def summary(self) -> dict[str, Any]:
        """Measures compare only if the `identity` is the same."""
        cuts = self.cuts
        parts = chain(
            [cuts.identity(), cuts.audio_identity()], self.speakers, self.texts, map(str, self.segments)
        )
        return {
            "identity": digest_of(parts),
            "cuts": len(cuts),
            "seconds": self._seconds(range(len(cuts))),
            "speakers": len(set(self.speakers) - {""}),
        }

    def describe(self) -> str:
        duration = describe_duration(self.summary["seconds"])
        return f"{len(self.cuts):,} cuts, {duration}, of {self.summary['speakers']} known speakers"

    def _seconds(self, rows: Sequence[int]) -> float:
        return float(self.samples[list(rows)].sum()) / SAMPLE_RATE

    def _rows_by(self, names: Sequence[str], rows: Sequence[int]) -> list[list[int]]:
        groups: dict[str, list[int]] = {}
        for row in rows:
            groups.setdefault(names[row], []).append(row)
        return [groups[name] for name in sorted(groups, key=lambda name: digest_of([name]))]

    def _split_within_speakers(self) -> Split | None:
        known = [row for row, speaker in enumerate(self.speakers) if speaker]
        groups = [rows for rows in self._rows_by(self.speakers, known) if len(rows) > 1]
        if len(groups) > 1:
            train = [row for rows in groups for row in rows[::2]]
            test = [row for rows in groups for row in rows[1::2]]
            return Split(train, test)
        if known:
            self.notes.append("There is no speaker accuracy: it needs two speakers with two cuts each.")
        return None

    def _split_texts(self, has_any: bool) -> Split | None:
        rows = [row for row, text in enumerate(self.texts) if text]
        if self._seconds(rows) >= LEAST_TRANSCRIBED:
            return self._hold_out(rows, "CER")
        if has_any:
            self.notes.append(
                "There is no CER: it needs about ten minutes of transcribed cuts, each of up to "
                f"{LONGEST_CUT} s and {FRAME_RATE} characters a second. The sample has "
                f"{describe_duration(self._seconds(rows))}."
            )
        return None

    def _hold_out(self, rows: list[int], measure: str) -> Split | None:
        """About a quarter of the audio, in whole speakers."""
        known = [row for row in rows if self.speakers[row]]
        by_speaker = 2 * len(known) > len(rows)
        recordings = list(map(str, self.cuts.numbers("group_key")))
        groups = self._rows_by(self.speakers, known) if by_speaker else self._rows_by(recordings, rows)
        if len(groups) < 2:
            self.notes.append(
                f"There is no {measure}: it is scored on unseen speakers, and there is only one."
            )
            return None
        total = sum(map(self._seconds, groups))
        test: list[int] = []
        for group in groups:
            if (
                self._seconds(test) < _HELD_OUT * total
                and self._seconds(test + group) <= _MOST_HELD_OUT * total
            ):
                test += group
        test = test or min(groups, key=self._seconds)
        if len(test) < 2 or self._seconds(test) < _LEAST_HELD_OUT:
            self.notes.append(
                f"There is no {measure}: all speakers but one have too little audio to score it on."
            )
            return None
        if not by_speaker:
            self.notes.append(
                f"The speakers are not known, so the {measure} is scored on unseen recordings, which may "
                "flatter it."
            )
        return Split(sorted({*chain(*groups)} - {*test}), sorted(test))

    def _has_enough_phones(self) -> bool:
        phones = np.concatenate(self.phones)
        kinds = len(np.unique(phones[phones >= 0]))
        frames = int((phones >= 0).sum())
        if kinds < 2:
            raise UserError("The alignments give the cuts' frames fewer than two phones. Check their times.")
        needed = _FRAMES_PER_CELL * CLUSTERS * kinds
        if frames < needed:
            self.notes.append(
                f"There are no measures of phones: {kinds} phones need {needed / FRAME_RATE:.0f} s of "
                f"aligned audio, and the sample has {frames / FRAME_RATE:.0f} s."
            )
        return frames >= needed

    def _abx_task(self) -> AbxTask:
        task = AbxTask(self.segments, self.speakers, self.frames)
        self.notes += [
            f"There is no ABX {kind} speakers: it needs more speech of {whom}."
            for kind, whom in (("within", "a known speaker"), ("across", "two known speakers"))
            if kind not in task.kinds
        ]
        return task


def _order(cuts: CutTable) -> np.ndarray:
    """Some speakers take turns until their cuts run out, and then some others. Hashes stand in for chance."""
    speakers = np.unique(cuts.numbers("group_key"), return_inverse=True)[1]
    grouped = np.lexsort((cuts.numbers("id_key"), speakers))
    speakers = speakers[grouped]
    turns = np.arange(len(cuts)) - np.searchsorted(speakers, speakers)
    return grouped[np.lexsort((speakers, turns, speakers // _SPEAKERS_AT_ONCE))]
