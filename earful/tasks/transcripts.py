"""What fine-tuning must know of all its transcripts. For a large corpus that is worked out once."""

import hashlib
import logging
from array import array
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import numpy as np

from earful.batch import SAMPLE_RATE, Transcript
from earful.data.columns import Columns, Writer
from earful.data.cuts import CutTable
from earful.data.index import encoded
from earful.data.splits import describe_share
from earful.errors import UserError, some_of
from earful.objectives.recognition.ctc import frames_needed
from earful.objectives.recognition.recogniser import Recogniser
from earful.text.rule import TextRule

logger = logging.getLogger(__name__)

_UNSPELLABLE = -1


def usual_rule(cuts: CutTable) -> TextRule:
    def fill(writer: Writer) -> None:
        writer.add("rule", asdict(TextRule.for_texts(cuts.texts)))

    return TextRule(**cuts.derived("the transcripts' case", None, fill).value("rule"))


def alphabet(cuts: CutTable, rule: TextRule) -> str:
    def fill(writer: Writer) -> None:
        characters = set[str]()
        for text in cuts.texts:
            characters.update(rule(text))
        writer.add("alphabet", {"characters": "".join(sorted(characters))})

    return cuts.derived("the transcripts' alphabet", rule, fill).value("alphabet")["characters"]


@dataclass
class Transcripts:
    cuts: CutTable
    role: str
    recogniser: Recogniser
    lenient: bool  # Characters outside the vocabulary are then left out of the loss, and count as errors.

    def transcribe(self, written: str, samples: int) -> Transcript:
        vocabulary = self.recogniser.vocabulary
        return Transcript(samples, vocabulary.encode_known(text := vocabulary.rule(written)), text)

    def fits(self, transcript: Transcript) -> bool:
        return self._frames_needed(transcript.tokens) <= self._frames(transcript.samples)

    @property
    def about(self) -> dict[str, Any]:
        """An `identity`, the number of `words`, and the `strangers` that the vocabulary lacks."""
        return self._columns.value("about")

    def usable(self, max_duration: float, begun: bool) -> CutTable:
        """The others are named. A run that has not `begun` is refused if they are most of the data."""
        cuts, needed = self.cuts, self._columns.numbers("needed", np.int32)
        too_long = cuts.samples > max_duration * SAMPLE_RATE
        faults = {
            f"they are longer than --max-duration {max_duration:g}": too_long,
            "they have characters outside the vocabulary": needed == _UNSPELLABLE,
            "their transcripts have no words": needed == 0,
            "their transcripts have more tokens than fit their frames": needed > self._frames(cuts.samples),
        }
        kept, notes = np.ones(len(cuts), bool), []
        for reason, found in faults.items():
            if ids := cuts.ids[found & kept]:
                notes.append(f"{len(ids)} {self.role} cuts are left out, as {reason}: {some_of(ids, 10)}.")
            kept &= ~found
        if notes:
            notes.append(f"In all that is {describe_share(cuts, ~kept)}.")
        if strangers := self.about["strangers"]:
            effect = ", which count as errors" * self.lenient
            notes.append(
                f"Characters outside the vocabulary, in {self.role}: {some_of(strangers, 30)}{effect}."
            )
        # A long dev recording is no loss, as `earful decode` scores it.
        counted = cuts.take(~too_long) if self.role == "validation" else cuts
        usable = cuts.take(kept)
        loses_most = len(usable) < len(counted) / 2 or usable.seconds < counted.seconds / 2
        if not usable or (loses_most and not begun):
            notes.append("That is too much to lose." + " Check the transcripts." * any(~kept & ~too_long))
            if too_long.any():
                notes.append(
                    f"For the long ones, raise --max-duration to {cuts.samples.max() // SAMPLE_RATE + 1}, "
                    "or prepare them from a list of timed segments. --max-keep-size "
                    f"{int(max_duration * SAMPLE_RATE)} does without them."
                )
            raise UserError(" ".join(notes))
        if notes:
            logger.warning("%s", " ".join(notes))
        return usable

    def _frames(self, samples: Any) -> Any:
        return self.recogniser.backbone.frontend.count_frames(samples)

    def _frames_needed(self, tokens: Any) -> int:
        return frames_needed(tokens) if self.recogniser.ctc else len(tokens)

    @cached_property
    def _columns(self) -> Columns:
        vocabulary = self.recogniser.vocabulary
        settings = list(vocabulary.tokens), vocabulary.bpe_model, vocabulary.rule, bool(self.recogniser.ctc)
        return self.cuts.derived(f"the {self.role} transcripts", (settings, self.lenient), self._fill)

    def _fill(self, writer: Writer) -> None:
        vocabulary, needed, strangers = self.recogniser.vocabulary, array("i"), set[str]()
        digest, words = hashlib.sha256(), 0
        for text in map(vocabulary.rule, self.cuts.texts):
            digest.update(b"\n" * bool(needed) + encoded(text))
            words += len(text.split())
            if (tokens := vocabulary.encode(text)) is None:
                strangers |= {character for character in set(text) if vocabulary.encode(character) is None}
                tokens = vocabulary.encode_known(text) or None if self.lenient else None
            needed.append(_UNSPELLABLE if tokens is None else self._frames_needed(tokens))
        writer.add("needed", needed)
        about = {"identity": digest.hexdigest()[:16], "words": words, "strangers": sorted(strangers)}
        writer.add("about", about)
