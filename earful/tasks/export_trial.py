"""An export beside its source, on speech: their outputs, word error rates, sizes and speeds."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple, Self

import torch
from torch import Tensor

from earful.audio.reading import Clip
from earful.batch import SAMPLE_RATE
from earful.data.cuts import read_cuts
from earful.errors import UserError, some_of
from earful.evaluation.scoring_rule import ScoringRule
from earful.evaluation.wer import References, bootstrap_interval
from earful.interop.exportable import Runner
from earful.runtime.console import with_progress
from earful.runtime.device import keep_heap
from earful.text.edits import count_errors
from earful.text.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

_SHORTEST, _LONGEST = 0.1, 60  # Seconds. A cut is run whole, and attention's memory grows with its square.
_SAMPLE_SECONDS = 5
_MORE_ERRORS = 0.1  # As a share of the source's.
# An output that ignores the audio has 1 or more. wav2vec 2.0 Base has 0.37 in int8, and as few word errors.
_LARGEST_DEVIATION = 0.9


class Version(NamedTuple):
    name: str
    run: Runner
    size: int  # Bytes


@dataclass
class _Result:
    seconds: float = 0
    texts: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Trial:
    clips: Sequence[Clip]
    vocabulary: Vocabulary | None = None  # With one, the outputs are scored against the references.
    references: Sequence[str] = ()

    @classmethod
    def on_sample(cls) -> Self:
        """For want of the user's speech. It is synthetic English, and so shows only a gross fault."""
        voices = sorted(map(str, (files("earful.prepare") / "sample_data").iterdir()))
        return cls([Clip(path, _SAMPLE_SECONDS * SAMPLE_RATE) for path in voices if path.endswith(".opus")])

    @classmethod
    def on_cuts(cls, manifest: Path, vocabulary: Vocabulary | None) -> Self:
        cuts = read_cuts([manifest])
        if vocabulary:
            cuts = References.of(cuts, manifest, "Give --cuts a manifest that has some.").cuts
        fits = (cuts.samples >= _SHORTEST * SAMPLE_RATE) & (cuts.samples <= _LONGEST * SAMPLE_RATE)
        lengths = f"from {_SHORTEST:g} to {_LONGEST} s long"
        if not fits.any():
            raise UserError(f"No cut in {manifest} is {lengths}. Give --cuts a manifest of utterances.")
        if not fits.all():
            logger.warning(f"These cuts are not {lengths}, and are left out: {some_of(cuts.ids[~fits])}.")
        cuts = cuts.take(fits)
        clips = [cuts.clip(row) for row in range(len(cuts))]
        if not vocabulary:
            return cls(clips)
        references = list(cuts.texts)
        if not any(map(ScoringRule.for_references(references), references)):
            raise UserError(f"The transcripts in {manifest} have no words. Check them.")
        return cls(clips, vocabulary, references)

    def compare(self, source: Version, export: Version) -> None:
        """Log how they do, and raise `UserError` if the export is clearly worse."""
        keep_heap()  # As in decoding. torch would otherwise be slower than it need be.
        ours, theirs = _Result(), _Result()
        error = variation = 0.0
        for clip in with_progress(self.clips, "Comparing", len(self.clips), "cuts"):
            audio = torch.from_numpy(clip.read())
            expected = self._run(source, audio, ours)  # In turns, so that other load slows both alike.
            error += (self._run(export, audio, theirs) - expected).square().sum().item()
            variation += (expected - expected.mean(0)).square().sum().item()
        deviation = (error / max(variation, 1e-30)) ** 0.5

        seconds = sum(clip.samples for clip in self.clips) / SAMPLE_RATE
        rule = ScoringRule.for_references(self.references)
        words = [len(rule(text).split()) for text in self.references]
        errors = [self._errors(result, rule) for result in (ours, theirs)]
        logger.info(f"On {seconds:,.0f} s of speech, one cut at a time, with {_threads()}:")
        for version, result, counts in zip((source, export), (ours, theirs), errors, strict=True):
            speed = seconds / result.seconds
            line = f"  {version.name:<12}{version.size / 1e6:9,.1f} MB{speed:8.1f} × real time"
            if self.vocabulary:
                line += (
                    f"   WER {sum(counts) / sum(words):.2%} ({sum(counts):,} errors in {sum(words):,} words)"
                )
            logger.info(line)
        logger.info(
            f"The export has {export.size / source.size:.2f} of the size and "
            f"{ours.seconds / theirs.seconds:.2f} times the speed. Its outputs deviate by {deviation:.1%} of "
            "their variation over time."
        )
        if self.vocabulary and is_clearly_worse(errors[0], errors[1], words):
            _refuse(f"makes {sum(errors[1]):,} errors where its source makes {sum(errors[0]):,}")
        if not deviation <= _LARGEST_DEVIATION:
            _refuse(f"deviates from its source by {deviation:.0%}")

    def _run(self, version: Version, audio: Tensor, result: _Result) -> Tensor:
        start = time.perf_counter()
        (output,) = version.run([audio])
        result.seconds += time.perf_counter() - start
        if self.vocabulary:
            result.texts.append(self.vocabulary.decode(output.argmax(-1).unique_consecutive().tolist()))
        return output

    def _errors(self, result: _Result, rule: Callable[[str], str]) -> list[int]:
        pairs = zip(map(rule, self.references), map(rule, result.texts), strict=True)
        return [count_errors([pair])["errors"] for pair in pairs]


def is_clearly_worse(before: Sequence[int], after: Sequence[int], words: Sequence[int]) -> bool:
    """From each cut's counts: whether errors rise by much, and by more than the choice of cuts explains."""
    added = [new - old for old, new in zip(before, after, strict=True)]
    interval = bootstrap_interval(added, words)
    return sum(added) > _MORE_ERRORS * sum(before) and (interval is None or interval[0] > 0)


def _threads() -> str:
    count = torch.get_num_threads()
    return "one thread" if count == 1 else f"{count} threads"


def _refuse(fault: str) -> None:
    raise UserError(f"The export {fault}, so it is discarded. If it has --int8 1, export without that.")
