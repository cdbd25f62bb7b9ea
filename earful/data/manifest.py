"""Finding, parsing and writing lhotse cut manifests."""

import gzip
import json
import zlib
from collections.abc import Callable, Iterable, Iterator
from enum import IntEnum
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from earful.audio.reading import ALL_CHANNELS
from earful.batch import SAMPLE_RATE
from earful.data.supervisions import channels_of, cuts_of_supervisions, has_sides, own_supervisions
from earful.errors import UserError
from earful.io import atomic
from earful.io.json_lines import fits, parse_json, read_json

Parsed = TypeVar("Parsed")
CHECKSUM_KEY = "audio_checksum"
AUTOMATIC_KEY = "automatic_transcript"  # Among a supervision's custom fields.
# Before a training split's name: its transcribed recordings that are too long to train on, whole.
LONG = "long-"
CLIPS = "clips-"  # Before a split's name: its long transcribed cuts are cut into clips.
LEDGER_SUFFIX = ".prepared.json"  # After a corpus's name: what `earful prepare` notes about its manifests.
READERS_LOCK = ".readers.lock"  # Beside manifests. Runs hold it, so that their audio is not deleted.


class Transcribed(IntEnum):
    NO = 0
    YES = 1  # Perhaps with no words.
    CUT_THROUGH = 2  # So that it has none.
    AUTOMATIC = 3  # By a recogniser. It is trained on, and never scored against.


class Cut(NamedTuple):
    id: str
    speaker: str  # Empty where unknown, like `text`.
    text: str
    path: str  # As in Kaldi, a command that prints the audio ends in |.
    channel: int
    start: int  # At 16 kHz, like `samples`.
    samples: int
    recording: str
    transcript: Transcribed
    checksum: str  # Of the recording's audio, if `earful prepare` wrote the cut.
    language: str = ""
    recording_samples: int = 0


def find_manifests(folder: Path, split: str = "") -> list[Path]:
    """The manifests in `folder` whose split begins with `split`."""
    if not folder.is_dir():
        raise UserError(
            f"The manifest folder {folder} does not exist. Run ./prepare.sh or `earful prepare`, "
            "or name another with --manifest-dir."
        )
    return sorted(path for end in ("jsonl.gz", "jsonl") for path in folder.glob(f"[!.]*_cuts_{split}*.{end}"))


def name_parts(manifest: Path) -> tuple[str, str]:
    """CORPUS and SPLIT of CORPUS_cuts_SPLIT. A name of another form is all split."""
    corpus, _, split = manifest.name.partition(".jsonl")[0].rpartition("_cuts_")
    return corpus, split


def corpus_of(manifest: Path) -> str:
    return manifest.name.partition("_cuts")[0].partition(".json")[0]


def count_rejected(manifest: Path) -> int:
    """The entries of a dev or test split that `earful prepare` rejected, and that its manifest so lacks."""
    ledger = read_json(manifest.with_name(corpus_of(manifest) + LEDGER_SUFFIX))
    return ledger["rejected_counts"].get(manifest.name, 0) if fits(ledger, rejected_counts=dict) else 0


def is_prepared(manifest: Path) -> bool:
    """By an `earful prepare` that records each manifest's sources, and that asks about doubtful splits."""
    ledger = read_json(manifest.with_name(corpus_of(manifest) + LEDGER_SUFFIX))
    return fits(ledger, origins=dict) and manifest.name in ledger["origins"]


def read_manifest(path: Path, parse: Callable[[dict[str, Any]], Parsed]) -> Iterator[Parsed]:
    if not path.is_file():
        raise UserError(f"The manifest {path} does not exist. Check the path, or run `earful prepare`.")
    number = 0
    try:
        opener = gzip.open if path.suffix == ".gz" else open
        with atomic.naming(path), opener(path, "rt", encoding="utf-8-sig") as lines:
            first = lines.readline()
            if first.lstrip().startswith("["):  # lhotse's .json is one array.
                number = 1
                yield from map(parse, parse_json(first + lines.read()))
                return
            for number, line in enumerate(chain([first], lines), 1):  # noqa: B007
                if line.strip():
                    yield parse(parse_json(line))
    except UserError as error:
        raise UserError(f"{path}, line {number}: {error}") from None
    except (EOFError, gzip.BadGzipFile, zlib.error, UnicodeDecodeError) as error:
        raise UserError(
            f"The manifest {path} is damaged ({error}). Prepare the corpus again, or delete the file."
        ) from error
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError) as error:
        raise UserError(
            f"{path}, line {number} is not a lhotse cut with a recording ({error!r}). "
            "Make cut manifests with `earful prepare`."
        ) from error


def write_manifest(scratch: Path, cuts: Iterable[dict[str, Any]]) -> None:
    """Without a name or a time in the file, the same cuts make the same bytes."""
    with scratch.open("wb") as file, gzip.GzipFile("", "wb", 5, file, mtime=0) as lines:
        lines.writelines(json.dumps(cut).encode() + b"\n" for cut in cuts)


def read_manifest_cuts(path: Path) -> Iterator[Cut]:
    return chain.from_iterable(read_manifest(path, parse_cuts))


def parse_cuts(cut: dict[str, Any]) -> list[Cut]:
    """One or, if its supervisions lie on different channels, one for each of those."""
    if cut["type"] == "MultiCut" and has_sides(cut):
        return [parse_cut(part) for part in cuts_of_supervisions(cut)]
    return [parse_cut(cut)]


def parse_cut(cut: dict[str, Any]) -> Cut:
    remedy = "Write its audio to a file first, as lhotse's `CutSet.save_audios` does."
    if cut["type"] not in ("MonoCut", "MultiCut", "Cut"):
        raise UserError(f"a {cut['type']} cannot be read. {remedy}")
    recording = cut["recording"]
    for transform in recording.get("transforms") or []:
        if transform["name"] != "Resample":
            raise UserError(
                f"the {transform['name']} transform of cut {cut['id']} cannot be applied. {remedy}"
            )
    wanted = channels_of(cut)
    source = next((s for s in recording["sources"] if set(wanted) <= set(s["channels"])), None)
    if (
        not source
        or source["type"] not in ("file", "command")
        or len(wanted) not in (1, len(source["channels"]))
    ):
        raise UserError(f"cut {cut['id']} is not one channel, or all channels, of one audio file. {remedy}")
    if cut["start"] < 0 or cut["duration"] <= 0:
        raise UserError(f"cut {cut['id']} has a negative start or no duration. Remove it.")
    supervisions, cut_through = own_supervisions(cut)
    said = [part for part in supervisions if part.get("text") is not None and not cut_through]
    transcript = Transcribed.CUT_THROUGH if cut_through else Transcribed(bool(said))
    if any((part.get("custom") or {}).get(AUTOMATIC_KEY) for part in said):
        transcript = Transcribed.AUTOMATIC
    return Cut(
        id=str(cut["id"]),
        speaker=str(next((s["speaker"] for s in supervisions if s.get("speaker")), "")),
        text=" ".join(filter(None, (part["text"] for part in said))),
        path=f"{source['source']} |" if source["type"] == "command" else source["source"],
        channel=source["channels"].index(wanted[0]) if len(wanted) == 1 else ALL_CHANNELS,
        start=round(cut["start"] * SAMPLE_RATE),
        samples=round(cut["duration"] * SAMPLE_RATE),
        recording=str(recording["id"]),
        transcript=transcript,
        checksum=str((cut.get("custom") or {}).get(CHECKSUM_KEY, "")),
        language=str(next((s["language"] for s in supervisions if s.get("language")), "")),
        recording_samples=round(recording.get("duration", cut["start"] + cut["duration"]) * SAMPLE_RATE),
    )
