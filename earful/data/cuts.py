"""lhotse cut manifests, held as a few arrays: a million cuts as objects would take gigabytes per rank."""

import gzip
import hashlib
import json
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np

from earful.batch import SAMPLE_RATE
from earful.data.audio import ALL_CHANNELS, Clip, read_audio
from earful.errors import UserError

Parsed = TypeVar("Parsed")


class _Cut(NamedTuple):
    id: str
    speaker: str
    text: str
    path: str
    channel: int
    start: int
    samples: int


@dataclass(frozen=True)
class CutTable:
    ids: np.ndarray
    speakers: np.ndarray  # Empty where unknown, like `texts`.
    texts: np.ndarray
    paths: np.ndarray
    channels: np.ndarray
    starts: np.ndarray  # At 16 kHz, like `samples`.
    samples: np.ndarray

    def __len__(self) -> int:
        return len(self.ids)

    def take(self, rows: np.ndarray | list[bool]) -> Self:
        return type(self)(*(getattr(self, column.name)[rows] for column in fields(self)))

    @property
    def seconds(self) -> float:
        return float(self.samples.sum()) / SAMPLE_RATE

    def describe(self) -> str:
        length = f"{self.seconds / 3600:.1f} h" if self.seconds >= 3600 else f"{self.seconds / 60:.1f} min"
        return f"{len(self):,} cuts, {length}"

    def identity(self) -> str:
        """A hash of what decides the epoch plan. It leaves out paths, so a corpus may move."""
        digest = hashlib.sha256("\n".join(self.ids).encode())
        digest.update(np.stack([self.channels, self.starts, self.samples]).astype("<i8").tobytes())
        return digest.hexdigest()[:16]

    def clip(self, row: int) -> Clip:
        return Clip(self.paths[row], int(self.samples[row]), int(self.starts[row]), int(self.channels[row]))

    def audio(self, row: int, offset: int = 0, samples: int | None = None) -> np.ndarray:
        samples = int(self.samples[row]) - offset if samples is None else samples
        return read_audio(self.paths[row], int(self.starts[row]) + offset, samples, int(self.channels[row]))


def find_manifests(folder: Path, split: str = "") -> list[Path]:
    """The manifests in `folder` whose split begins with `split`."""
    if not folder.is_dir():
        raise UserError(
            f"The manifest folder {folder} does not exist. Run ./prepare.sh or `earful prepare`, "
            "or name another with --manifest-dir."
        )
    return sorted(path for end in ("jsonl.gz", "jsonl") for path in folder.glob(f"[!.]*_cuts_{split}*.{end}"))


def read_cuts(manifests: Sequence[Path]) -> CutTable:
    """Read manifests into one table, sorted by id. A cut that several of them list is kept once."""
    cuts: dict[str, _Cut] = {}
    for manifest in manifests:
        for cut in read_manifest(manifest, _parse_cut):
            if cuts.setdefault(cut.id, cut)[3:] != cut[3:]:
                raise UserError(
                    f"{manifest} gives the id {cut.id} to a second piece of audio ({cut.path}; the first is "
                    f"in {cuts[cut.id].path}). Labels are stored by id, so make the ids unique."
                )
    if not cuts:
        raise UserError(f"There are no cuts in {', '.join(map(str, manifests))}. Prepare the corpus again.")
    columns = list(zip(*sorted(cuts.values()), strict=True))
    return CutTable(
        *(np.array(column, dtype=np.dtypes.StringDType()) for column in columns[:4]),
        *(np.array(column, dtype=np.int64) for column in columns[4:]),
    )


def read_manifest(path: Path, parse: Callable[[dict[str, Any]], Parsed]) -> Iterator[Parsed]:
    if not path.is_file():
        raise UserError(f"The manifest {path} does not exist. Check the path, or run `earful prepare`.")
    number = 0
    try:
        with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8-sig") as lines:
            for number, line in enumerate(lines, 1):  # noqa: B007
                if line.strip():
                    yield parse(json.loads(line))
    except UserError as error:
        raise UserError(f"{path}, line {number}: {error}") from None
    except (EOFError, gzip.BadGzipFile, zlib.error, UnicodeDecodeError) as error:
        raise UserError(f"The manifest {path} is damaged ({error}). Prepare the corpus again.") from error
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError) as error:
        raise UserError(
            f"{path}, line {number} is not a lhotse cut with a recording ({error!r}). "
            "Make cut manifests with `earful prepare`."
        ) from error


def _parse_cut(cut: dict[str, Any]) -> _Cut:
    remedy = "Write its audio to a file first, as lhotse's `CutSet.save_audios` does."
    if cut["type"] not in ("MonoCut", "MultiCut", "Cut"):
        raise UserError(f"a {cut['type']} cannot be read. {remedy}")
    recording = cut["recording"]
    for transform in recording.get("transforms") or []:
        if transform["name"] != "Resample":
            raise UserError(
                f"the {transform['name']} transform of cut {cut['id']} cannot be applied. {remedy}"
            )
    wanted = cut["channel"] if isinstance(cut["channel"], list) else [cut["channel"]]
    source = next((s for s in recording["sources"] if set(wanted) <= set(s["channels"])), None)
    if source is None or source["type"] != "file" or len(wanted) not in (1, len(source["channels"])):
        raise UserError(f"cut {cut['id']} is not one channel, or all channels, of one audio file. {remedy}")
    if cut["start"] < 0 or cut["duration"] <= 0:
        raise UserError(f"cut {cut['id']} has a negative start or no duration. Remove it.")
    supervisions = sorted(cut.get("supervisions") or [], key=lambda supervision: supervision["start"])
    return _Cut(
        text=" ".join(supervision["text"] for supervision in supervisions if supervision.get("text")),
        id=str(cut["id"]),
        speaker=str(next((s["speaker"] for s in supervisions if s.get("speaker")), "")),
        path=source["source"],
        channel=source["channels"].index(wanted[0]) if len(wanted) == 1 else ALL_CHANNELS,
        start=round(cut["start"] * SAMPLE_RATE),
        samples=round(cut["duration"] * SAMPLE_RATE),
    )
