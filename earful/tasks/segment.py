"""`earful align --segment 1`: a manifest in which clips with their words take the place of long cuts."""

import logging
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from earful.batch import SAMPLE_RATE
from earful.data.cuts import describe_duration
from earful.data.fingerprints import clip_of, stored_fingerprints
from earful.data.leaks import HeldOut, held_out_manifests, is_held_out_manifest
from earful.data.manifest import CLIPS, Cut, corpus_of, name_parts, read_manifest_cuts, write_manifest
from earful.data.splits import LONGEST_UNCUT
from earful.data.supervisions import Fields
from earful.decoding.segmentation import Segment, segment
from earful.decoding.transcriber import Transcriber
from earful.errors import UserError
from earful.io.ownership import OwnFiles
from earful.tasks.new_manifest import cuts_with_fields, finetuning_flags, lhotse_cut, once_each
from earful.text.rule import is_ignored
from earful.text.tsv import spreadsheet_row

logger = logging.getLogger(__name__)

LEFT_OUT = "left-out.tsv"
_COLUMNS = ("id", "start", "end", "reason", "transcript", "heard")
_MISFIT, _HELD_OUT = "it fits badly, or is too short", "its audio is held out for dev or test"


def segment_manifest(manifest: Path, transcriber: Transcriber, identity: object, folder: Path) -> None:
    """Cuts that are short or have no transcript are written as they are. `identity` is the transcriber's."""
    name = f"{corpus_of(manifest)}_cuts_{CLIPS}{name_parts(manifest)[1]}.jsonl.gz"
    files = OwnFiles(folder, "--out-dir")
    files.check([name, LEFT_OUT])
    long = list(dict.fromkeys(filter(_is_long, read_manifest_cuts(manifest))))
    if not long:
        raise UserError(
            f"{manifest} has no transcribed cut of over {LONGEST_UNCUT:g} s, so there is nothing to segment. "
            "Fine-tune on it as it is."
        )
    found = once_each("Segmenting", long, lambda todo: _segments(todo, transcriber), identity, folder / name)
    segments = {cut: [Segment(*part) for part in parts] for cut, parts in found.items()}
    clips = {cut: [_clip(cut, part) for part in own if part.is_kept] for cut, own in segments.items()}
    leaking = _leaking(list(chain(*clips.values())), manifest)
    clips = {cut: [clip for clip in own if clip not in leaking] for cut, own in clips.items()}
    rows = [
        (
            cut.id,
            f"{part.start:.2f}",
            f"{part.end:.2f}",
            _HELD_OUT if part.is_kept else _MISFIT,
            part.text,
            part.heard,
        )
        for cut, own in segments.items()
        for part in own
        if not part.is_kept or _clip(cut, part) in leaking
    ]
    files.write({LEFT_OUT: "".join(spreadsheet_row(*row) + "\n" for row in [_COLUMNS, *rows])})
    kept = list(chain(*clips.values()))
    if not kept:
        raise UserError(
            f"No part of the long transcripts in {manifest} can be used: see {folder / LEFT_OUT}. Check that "
            "they belong to their audio, and that the model knows their language."
        )
    with files.replacing([name]) as scratch:
        write_manifest(scratch[name], _replaced(manifest, clips))
    _summarise(long, kept, manifest, folder / name)


def _segments(cuts: list[Cut], transcriber: Transcriber) -> Iterator[list[Segment]]:
    for cut, scores in zip(cuts, transcriber.log_probabilities(map(clip_of, cuts)), strict=True):
        yield segment(scores, cut.text, transcriber.vocabulary, transcriber.frame_rate)


def _is_long(cut: Cut) -> bool:
    return cut.samples > LONGEST_UNCUT * SAMPLE_RATE and bool(cut.text) and not is_ignored(cut.text)


def _clip(cut: Cut, part: Segment) -> Cut:
    """Its id has its start in the cut, in hundredths of a second."""
    start = round(part.start * SAMPLE_RATE)
    samples = min(cut.samples, round(part.end * SAMPLE_RATE)) - start
    id = f"{cut.id}-{round(100 * part.start):07}"
    return cut._replace(id=id, text=part.text, start=cut.start + start, samples=samples)


def _leaking(clips: list[Cut], manifest: Path) -> set[Cut]:
    """`earful prepare` keeps a long recording whole, also if a part of it repeats a test clip."""
    manifests = [] if is_held_out_manifest(manifest) else held_out_manifests(manifest.parent)
    if not manifests:
        return set()
    held_out = HeldOut(chain(*map(read_manifest_cuts, manifests)), stored_fingerprints(manifests))
    return {clip for clip, _ in held_out.repeats(lambda: clips)}


def _replaced(manifest: Path, clips: dict[Cut, list[Cut]]) -> Iterator[Fields]:
    for cut, fields in cuts_with_fields(manifest):
        if cut in clips:
            yield from (lhotse_cut(clip, fields) for clip in clips[cut])
        else:
            yield fields


def _summarise(long: list[Cut], clips: list[Cut], manifest: Path, written: Path) -> None:
    before, after = (describe_duration(sum(c.samples for c in cuts) / SAMPLE_RATE) for cuts in (long, clips))
    whole, kept = (sum(len(cut.text.replace(" ", "")) for cut in cuts) for cuts in (long, clips))
    logger.info(
        f"Wrote {written}. {len(long):,} long cuts, {before}, became {len(clips):,} clips, {after}, which "
        f"have {kept / whole:.0%} of their text. {written.with_name(LEFT_OUT)} lists the rest."
    )
    if not is_held_out_manifest(manifest):
        flags = finetuning_flags(manifest.parent, written, manifest)
        logger.info(f"It takes the place of {manifest.name}. Give `earful finetune` these flags:\n  {flags}")
