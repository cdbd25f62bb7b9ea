"""The vocabulary of a fine-tuning run, and which of its transcripts it can use.

Whatever takes a pass over all transcripts is cached beside the manifests of a large corpus.
"""

import hashlib
import logging
import math
from array import array
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from earful.batch import SAMPLE_RATE, Transcript
from earful.config.run import RunConfig
from earful.data.columns import Columns, Writer
from earful.data.cuts import CutTable
from earful.data.index import encoded
from earful.data.splits import describe_share
from earful.errors import UserError, some_of
from earful.interop.sources import open_model
from earful.objectives.recognition.ctc import frames_needed
from earful.objectives.recognition.recogniser import Recogniser
from earful.text.rule import WITHIN_WORDS, TextRule
from earful.text.vocabulary import Vocabulary, earlier_bpe_model

logger = logging.getLogger(__name__)

_UNSPELLABLE = -1


def choose_vocabulary(run: RunConfig, cuts: CutTable, begun: Vocabulary | None) -> Vocabulary:
    """`begun` is the vocabulary of a resumed run."""
    config = run.finetuning
    assert config
    base = begun
    if config.bpe_model:
        base = _of_bpe_model(config.bpe_model, begun)
    elif run.source and not begun and not config.new_head and not run.adaptation.keep_layers:
        base = _of_recogniser(run.source)
    if base is None:
        rule = config.choose_rule(lambda: _usual_rule(cuts))
        return Vocabulary.of_characters([_alphabet(cuts, rule)], rule)

    made_from_these_texts = begun and not base.bpe_model
    default_rule = partial(_usual_rule, cuts) if made_from_these_texts else base.default_rule
    rule = config.choose_rule(default_rule, base.rule)
    vocabulary = replace(base, rule=rule)
    if not begun and not config.bpe_model:
        texts = map(rule, cuts.texts) if vocabulary.has_long_tokens else [_alphabet(cuts, rule)]
        vocabulary = vocabulary.extended(texts)
        new = " ".join(vocabulary.tokens[len(base.tokens) :]) or "none"
        logger.info("The recogniser keeps its %d tokens. New ones: %s", len(base.tokens) - 1, new)
    return vocabulary


def _of_recogniser(source: Path) -> Vocabulary | None:
    checkpoint = open_model(source, verify=False)
    has_head = not all(name.startswith("backbone.") for name in checkpoint["model"])
    if not has_head or "vocabulary" not in checkpoint["data"]:
        return None
    vocabulary = Vocabulary.of_stored(checkpoint["data"]["vocabulary"])
    # Its rule dropped the signs that it had no token for. It can now learn them.
    return replace(vocabulary, rule=replace(vocabulary.rule, within=WITHIN_WORDS))


def _of_bpe_model(path: Path, begun: Vocabulary | None) -> Vocabulary:
    vocabulary = Vocabulary.of_bpe_model(path)
    if begun is None:
        return vocabulary
    if begun.identity == vocabulary.identity:
        return begun
    kept = earlier_bpe_model(path, begun.identity)
    if kept.is_file():
        logger.warning(
            f"{path} is a new model. This run goes on with the one that it began with, {kept}. To train with "
            "the new one, give another --exp-dir."
        )
        return begun
    return vocabulary


def _usual_rule(cuts: CutTable) -> TextRule:
    def fill(writer: Writer) -> None:
        writer.add("rule", asdict(TextRule.for_texts(cuts.texts)))

    return TextRule(**cuts.derived("the transcripts' case", None, fill).value("rule"))


def _alphabet(cuts: CutTable, rule: TextRule) -> str:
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
        text = vocabulary.rule(written)
        return Transcript(samples, vocabulary.encode_known(text), text)

    def fits(self, transcript: Transcript) -> bool:
        return self._frames_needed(transcript.tokens) <= self._frames(transcript.samples)

    @property
    def about(self) -> dict[str, Any]:
        """An `identity`, the number of `words`, and the `unknown` characters."""
        return self._columns.value("about")

    def usable(self, max_duration: float, begun: bool) -> CutTable:
        """The cuts that can be used. A run that has not `begun` is refused if the others are most of them."""
        cuts = self.cuts
        needed = self._columns.numbers("needed", np.int32)
        too_long = cuts.samples > max_duration * SAMPLE_RATE
        faults = {
            f"they are longer than --max-duration {max_duration:g}": too_long,
            "they have characters outside the vocabulary": needed == _UNSPELLABLE,
            "their transcripts have no words": needed == 0,
            "their transcripts have more tokens than fit their frames": needed > self._frames(cuts.samples),
        }
        kept = np.ones(len(cuts), bool)
        notes = []
        for reason, found in faults.items():
            if ids := cuts.ids[found & kept]:
                notes.append(f"{len(ids)} {self.role} cuts are left out, as {reason}: {some_of(ids, 10)}.")
            kept &= ~found
        if notes:
            notes.append(f"In all that is {describe_share(cuts, ~kept)}.")
        if unknown := self.about["unknown"]:
            effect = ", which count as errors" if self.lenient else ""
            notes.append(
                f"Characters outside the vocabulary, in {self.role}: {some_of(unknown, 30)}{effect}."
            )
        # A long dev recording is no loss, as `earful decode` scores it.
        counted = cuts.take(~too_long) if self.role == "validation" else cuts
        usable = cuts.take(kept)
        loses_most = len(usable) < len(counted) / 2 or usable.seconds < counted.seconds / 2
        if not usable or (loses_most and not begun):
            notes.append("That is too much to lose.")
            if (~kept & ~too_long).any():
                notes.append("Check the transcripts.")
            if too_long.any():
                notes.append(
                    f"For the long ones, raise --max-duration to {cuts.samples.max() // SAMPLE_RATE + 1}, "
                    "or cut them into clips with `earful align --segment 1`. --max-keep-size "
                    f"{int(max_duration * SAMPLE_RATE)} does without them."
                )
            raise UserError(" ".join(notes))
        if notes:
            logger.warning("%s", " ".join(notes))
        return usable

    def _frames(self, samples: Any) -> Any:
        return self.recogniser.backbone.count_frames(samples)

    def _frames_needed(self, tokens: Any) -> int:
        """Of the backbone's."""
        ctc = self.recogniser.ctc
        for_ctc = math.ceil(frames_needed(tokens) / ctc.upsampling) if ctc else 0
        return max(for_ctc, len(tokens) if self.recogniser.transducer else 0)

    @cached_property
    def _columns(self) -> Columns:
        vocabulary = self.recogniser.vocabulary
        heads = {name: head.upsampling for name, head in self.recogniser.heads.items()}
        settings = list(vocabulary.tokens), vocabulary.bpe_model, vocabulary.rule, heads
        return self.cuts.derived(f"the {self.role} texts", (settings, self.lenient), self._fill)

    def _fill(self, writer: Writer) -> None:
        vocabulary = self.recogniser.vocabulary
        needed = array("i")  # Frames, for each cut.
        unknown: set[str] = set()
        digest = hashlib.sha256()
        words = 0
        for text in map(vocabulary.rule, self.cuts.texts):
            if needed:
                digest.update(b"\n")
            digest.update(encoded(text))
            words += len(text.split())
            tokens = vocabulary.encode(text)
            if tokens is None:
                unknown |= {character for character in set(text) if vocabulary.encode(character) is None}
                if self.lenient:
                    tokens = vocabulary.encode_known(text) or None
            needed.append(_UNSPELLABLE if tokens is None else self._frames_needed(tokens))
        writer.add("needed", needed)
        about = {"identity": digest.hexdigest()[:16], "words": words, "unknown": sorted(unknown)}
        writer.add("about", about)
