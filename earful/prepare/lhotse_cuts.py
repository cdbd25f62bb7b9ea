"""lhotse's manifests as a source to be checked: cuts, or recordings with their supervisions."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path

from earful.batch import SAMPLE_RATE
from earful.data.manifest import Cut, Transcribed, parse_cut, parse_cuts, read_manifest
from earful.data.supervisions import Fields, cuts_of_supervisions, supervisions_of
from earful.errors import UserError, some_of
from earful.prepare.columns import roles_among
from earful.prepare.corpus import NO_AUDIO, Corpus, Utterance, name_and_split, tidy, transcript
from earful.prepare.locator import Locator
from earful.prepare.pieces import LONGEST_UNCUT

logger = logging.getLogger(__name__)

_PARTS = re.compile("recordings?|supervisions?")


def kind_of_manifest(path: Path) -> str | None:
    """cuts, recordings or supervisions, if it is one of lhotse's."""
    with suppress(UserError):
        first = next(read_manifest(path, dict), {})
        if str(first.get("type")).endswith("Cut"):
            return "cuts"
        if first.keys() >= {"id", "sources", "sampling_rate"}:
            return "recordings"
        if first.keys() >= {"id", "recording_id", "start", "duration"} and "path" not in roles_among(first):
            return "supervisions"
    return None


def read_lhotse(path: Path, kind: str, audio_root: Path | None) -> Corpus:
    if kind == "cuts":
        if next(read_manifest(path, lambda fields: "kmeans" in (fields.get("custom") or {})), False):
            logger.warning(
                "The labels in %s are not carried over. To use them, name it with --train-cuts.", path
            )
        return _to_corpus(path, path, chain.from_iterable(read_manifest(path, parts_of)), audio_root)
    partner = _partner(path, "supervisions" if kind == "recordings" else "recordings")
    recordings, supervisions = (path, partner) if kind == "recordings" else (partner, path)
    if recordings is None:
        raise UserError(
            f"{path} holds lhotse supervisions, which name no audio. Put their recordings beside it."
        )
    by_recording: dict[str, list[Fields]] = defaultdict(list)
    if supervisions:
        logger.info("%s is read with %s.", recordings, supervisions.name)
        for id, part in read_manifest(supervisions, lambda fields: (fields["recording_id"], fields)):
            by_recording[id].append(part)
    parts = read_manifest(
        recordings, lambda fields: list(_of_recording(fields, by_recording.pop(fields["id"], [])))
    )
    named = recordings.with_name(_PARTS.sub("cuts", recordings.name))
    corpus = _to_corpus(recordings, named, chain.from_iterable(parts), audio_root)
    for part in chain(*by_recording.values()):
        corpus.rejected[f"{supervisions}, {part.get('id')}"] = f"{NO_AUDIO} ({part['recording_id']})"
    return corpus


def _partner(path: Path, kind: str) -> Path | None:
    """The manifest beside it whose name differs only in that word, or else the only one of that kind."""
    beside = [other for other in sorted(path.parent.glob("[!.]*.json*")) if kind_of_manifest(other) == kind]
    stem = _PARTS.sub("", path.name.partition(".json")[0])
    alike = [other for other in beside if _PARTS.sub("", other.name.partition(".json")[0]) == stem]
    found = alike or [
        other for other in beside if not (_PARTS.search(other.name) and _PARTS.search(path.name))
    ]
    if len(found) > 1 and not alike:
        raise UserError(
            f"{path} may go with any of {some_of([other.name for other in found])}. Give the pair a folder."
        )
    return found[0] if found else None


def _of_recording(recording: Fields, supervisions: list[Fields]) -> Iterator[Cut]:
    """Each supervision is a cut, and the audit judges whether it lies in the recording."""
    whole = {"type": "MultiCut", "recording": recording}
    for part in supervisions:
        place = {name: part[name] for name in ("id", "start", "duration")} | {
            "channel": part.get("channel", 0)
        }
        yield parse_cut(whole | place | {"supervisions": [part | {"start": 0}]})
    for source in recording["sources"] if not supervisions else ():
        id = recording["id"] + f"-{source['channels'][0]}" * (len(recording["sources"]) > 1)
        yield parse_cut(
            whole | {"id": id, "start": 0, "duration": recording["duration"], "channel": source["channels"]}
        )


def parts_of(fields: Fields) -> list[Cut]:
    """A long cut with several transcribed supervisions stands for those."""
    if (
        fields.get("duration", 0) > LONGEST_UNCUT
        and fields["type"] != "MixedCut"
        and sum(bool(part.get("text")) for part in supervisions_of(fields)) > 1
    ):
        return [parse_cut(part) for part in cuts_of_supervisions(fields)]
    return parse_cuts(fields)


def _to_corpus(path: Path, named: Path, found: Iterable[Cut], audio_root: Path | None) -> Corpus:
    (name, split), cuts = name_and_split(named), list(found)
    locator = Locator(path, [cut.path for cut in cuts], audio_root)
    if through := [cut.id for cut in cuts if cut.transcript == Transcribed.CUT_THROUGH]:
        logger.warning(
            f"{len(through):,} cuts of {path} hold only a part of a supervision, so they have no transcript: "
            f"{some_of(through)}."
        )
    utterances = [utterance_of(cut, locator.locate(cut.path), split) for cut in cuts]
    return Corpus(name, utterances, has_lists=True)


def utterance_of(cut: Cut, path: str, split: str) -> Utterance:
    return Utterance(
        cut.id,
        path,
        split,
        tidy(cut.speaker),
        transcript(cut.text) if cut.transcript == Transcribed.YES else None,
        (cut.start / SAMPLE_RATE, (cut.start + cut.samples) / SAMPLE_RATE),
        cut.channel,
        cut.recording,
        language=tidy(cut.language),
    )
