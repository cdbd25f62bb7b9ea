"""`earful transcribe --cuts`: a manifest in which untranscribed cuts have a model's own transcripts."""

import logging
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from statistics import fmean

import numpy as np

from earful.audio.reading import ALL_CHANNELS
from earful.batch import SAMPLE_RATE
from earful.data.cuts import describe_duration, read_cuts
from earful.data.fingerprints import clip_of
from earful.data.leaks import (
    find_leaks,
    held_out_manifests,
    is_held_out_manifest,
    is_named_as_held_out,
    record_no_leaks,
)
from earful.data.manifest import Cut, Transcribed, find_manifests, read_manifest_cuts, write_manifest
from earful.data.splits import LONGEST_UNCUT
from earful.decoding.transcriber import SearchConfig, Transcriber
from earful.decoding.words import as_text, words_of
from earful.errors import UserError
from earful.inference import InferenceConfig
from earful.interop.sources import open_model
from earful.io.identity import file_digest
from earful.io.ownership import OwnFiles
from earful.tasks.new_manifest import cuts_with_fields, finetuning_flags, identity_of, lhotse_cut, once_each

logger = logging.getLogger(__name__)

_SLACK = SAMPLE_RATE // 4  # Neighbouring cuts may share so much of their padding.
_TRANSCRIBED, _HELD_OUT = "has a transcript already", "repeats dev or test audio"
_REPEATED = "is listed twice"
_LONG = f"is in cuts of over {LONGEST_UNCUT:g} s, which `earful prepare` would cut"


def label_manifest(
    model: Path, manifest: Path, out: Path, least: float, search: SearchConfig, inference: InferenceConfig
) -> None:
    """The cuts keep their ids, so a run that reads both manifests has each once. `least` is a confidence."""
    read_cuts([manifest])  # It refuses what training would.
    files = _output(manifest, out)
    folders = list(dict.fromkeys([manifest.parent.resolve(), out.parent.resolve()]))
    held_out = [path for folder in folders for path in held_out_manifests(folder)]
    left_out = _candidates(manifest, folders, held_out)
    cuts = sorted(left_out.pop("", []), key=lambda cut: -cut.samples)  # Similar lengths share a batch.
    if not cuts:
        raise UserError(f"{manifest} has nothing to transcribe:{_by_reason(left_out)}")

    checkpoint = open_model(model)
    transcriber = Transcriber(checkpoint, model, search, inference)
    lm = search.lm and file_digest(search.lm)
    settings = identity_of(checkpoint), search.to_values() | {"lm": lm}, inference.precision
    heard = once_each("Transcribing", cuts, lambda todo: _hypotheses(todo, transcriber), settings, out)
    kept = {}
    for cut, (text, confidence) in heard.items():
        if not text:
            left_out["got no words"].append(cut)
        elif confidence < least:
            left_out[f"has a confidence below {least:g}"].append(cut)
        else:
            kept[cut] = text, confidence
    spread = _describe_confidences([confidence for text, confidence in heard.values() if text])
    if not kept:
        raise UserError(
            f"No transcript of {manifest} is kept:{_by_reason(left_out)}\n{spread}Check that the model knows "
            "the language, or lower --min-confidence."
        )

    logger.info(f"Kept {len(kept):,} cuts, {_duration(kept)}. {spread}".strip())
    if left_out:
        logger.info("The rest of the audio:%s", _by_reason(left_out))
    with files.replacing([out.name]) as scratch:
        write_manifest(scratch[out.name], _lines(manifest, kept))
    for folder in folders:
        with suppress(OSError):  # It only saves `earful finetune` the time of comparing the audio again.
            record_no_leaks(folder, [out], held_out)
    flags = finetuning_flags(manifest.parent, out)
    logger.info(f"Wrote {out}. To mix it in, give `earful finetune` these flags:\n  {flags}")


def _output(manifest: Path, out: Path) -> OwnFiles:
    if is_held_out_manifest(manifest) or is_named_as_held_out(manifest):
        raise UserError(
            f"By its name, {manifest} holds dev or test audio, which must not become training data. Name a "
            "training manifest, or use `earful decode`."
        )
    if is_held_out_manifest(out) or not out.name.endswith(".jsonl.gz"):
        raise UserError(f"--out-cuts {out} must name training data, as in auto_cuts_train.jsonl.gz.")
    files = OwnFiles(out.parent, "--out-cuts")
    files.check([out.name])
    if out.is_file() and out.stat().st_size and not read_cuts([out]).automatic.all():
        raise UserError(f"{out} has cuts without an automatic transcript. Choose another --out-cuts.")
    return files


def _candidates(manifest: Path, folders: list[Path], held_out: list[Path]) -> dict[str, list[Cut]]:
    """The cuts by the reason for which they are not transcribed. Those to transcribe have an empty one."""
    cuts = list(dict.fromkeys(read_manifest_cuts(manifest)))
    # Another manifest may have the same audio with a person's words, as that of long recordings does.
    others = (
        cut for folder in folders for path in find_manifests(folder) for cut in read_manifest_cuts(path)
    )
    covered = _Covered(
        [
            *(cut for cut in cuts if cut.transcript in (Transcribed.YES, Transcribed.AUTOMATIC)),
            *(cut for cut in others if cut.transcript == Transcribed.YES),
        ]
    )
    leaking = {leak.cut for leak in find_leaks([manifest], held_out)}
    found = defaultdict(list)
    seen = set()
    for cut in cuts:
        if cut.id in leaking:
            reason = _HELD_OUT
        elif covered.overlaps(cut):
            reason = _TRANSCRIBED
        elif cut.samples > LONGEST_UNCUT * SAMPLE_RATE:
            reason = _LONG
        else:
            reason = _REPEATED if clip_of(cut) in seen else ""
            seen.add(clip_of(cut))
        found[reason].append(cut)
    return found


class _Covered:
    """The stretches of files that these cuts cover."""

    def __init__(self, cuts: Iterable[Cut]) -> None:
        spans = defaultdict(list)
        for cut in cuts:
            spans[cut.path, cut.channel].append((cut.start, cut.start + cut.samples))
        # path -> (channel, the starts in order, the latest end up to each)
        self._by_file: dict[str, list[tuple[int, tuple[int, ...], list[int]]]] = {}
        for (path, channel), own in spans.items():
            starts, ends = zip(*sorted(own), strict=True)
            self._by_file.setdefault(path, []).append((channel, starts, list(accumulate(ends, max))))

    def overlaps(self, cut: Cut) -> bool:
        slack = min(_SLACK, cut.samples // 4)
        for channel, starts, ends in self._by_file.get(cut.path, ()):
            if channel == cut.channel or ALL_CHANNELS in (channel, cut.channel):
                begun = bisect_left(starts, cut.start + cut.samples - slack)
                if begun and ends[begun - 1] > cut.start + slack:
                    return True
        return False


def _hypotheses(cuts: list[Cut], transcriber: Transcriber) -> Iterator[tuple[str, float]]:
    """Each with the mean confidence of its words."""
    for found in transcriber.emissions(map(clip_of, cuts)):
        words = words_of(found, transcriber.vocabulary, transcriber.frame_rate)
        yield as_text(words), round(fmean(word.confidence for word in words), 4) if words else 0.0


def _lines(manifest: Path, kept: dict[Cut, tuple[str, float]]) -> Iterator[dict[str, object]]:
    unwritten = set(kept)
    for cut, fields in cuts_with_fields(manifest):
        if cut in unwritten:
            unwritten.remove(cut)
            text, confidence = kept[cut]
            labelled = cut._replace(text=text, transcript=Transcribed.AUTOMATIC)
            yield lhotse_cut(labelled, fields, confidence=confidence)


def _duration(cuts: Iterable[Cut]) -> str:
    return describe_duration(sum(cut.samples for cut in cuts) / SAMPLE_RATE)


def _by_reason(left_out: dict[str, list[Cut]]) -> str:
    return "".join(f"\n{_duration(cuts):>9}  {reason}" for reason, cuts in left_out.items())


def _describe_confidences(confidences: list[float]) -> str:
    if not confidences:
        return ""
    low, median, high = np.quantile(confidences, [0.25, 0.5, 0.75])
    return f"The quartiles of all confidences are {low:.2f}, {median:.2f} and {high:.2f}. "
