"""Frame labels, memory-mapped and found by cut id. docs/formats.md describes the folder."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from earful import atomic
from earful.batch import FRAME_RATE, SAMPLE_RATE
from earful.data.cuts import CutTable
from earful.errors import UserError, some_of

FORMAT_VERSION = 1
_DTYPE = np.dtype("<u2")
MOST_CLUSTERS = 2**16
_LENGTH_SLACK = 0.05  # Seconds. A feature's window leaves the last few milliseconds without a label.
_REMEDY = "Run `earful label` on these manifests, or name other labels with --label-dir."


def write_labels(folder: Path, labelled: Iterable[tuple[str, np.ndarray]], info: dict[str, Any]) -> None:
    """Store a stream of (cut id, labels). `info` has at least `num_clusters` and `label_rate`."""
    folder.mkdir(parents=True, exist_ok=True)
    lengths, digest = {}, hashlib.sha256()
    with atomic.replacing(folder / "labels.bin") as scratch:
        with scratch.open("wb") as file:
            for cut_id, labels in labelled:
                packed = labels.astype(_DTYPE).tobytes()
                file.write(packed)
                digest.update(cut_id.encode() + b"\n" + packed)
                lengths[cut_id] = len(labels)
        # info.json vouches for the other files, so it is absent while they change.
        (folder / "info.json").unlink(missing_ok=True)
    atomic.write_text(folder / "index.json", json.dumps(lengths))
    atomic.write_json(
        folder / "info.json", {"format_version": FORMAT_VERSION, **info, "identity": digest.hexdigest()[:16]}
    )


def read_labels(folder: Path) -> "LabelStore":
    if not (folder / "info.json").is_file():
        raise UserError(f"There are no labels in {folder}: it has no info.json. {_REMEDY}")
    try:
        info = json.loads((folder / "info.json").read_text())
        if info["format_version"] > FORMAT_VERSION:
            raise UserError(f"The labels in {folder} come from a newer Earful. Upgrade it.")
        lengths = json.loads((folder / "index.json").read_text())
        labels = np.memmap(folder / "labels.bin", _DTYPE, mode="r")
        if len(labels) != sum(lengths.values()):
            raise ValueError("labels.bin does not have the size that index.json states")
        return LabelStore(labels, lengths, info, str(folder))
    except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"The labels in {folder} are damaged ({error}). {_REMEDY}") from error


class LabelStore:
    def __init__(
        self,
        labels: np.ndarray,
        lengths: dict[str, int],
        info: dict[str, Any],
        origin: str,
        remedy: str = _REMEDY,
    ) -> None:
        """`labels` holds those of all cuts end to end, in the order of `lengths`."""
        self._labels, self.info, self.origin, self._remedy = labels, info, origin, remedy
        self.num_clusters: int = info["num_clusters"]
        self.rate: float = info["label_rate"]
        self.identity: str = info["identity"]
        ends = np.cumsum(list(lengths.values())).tolist()
        self._spans = {
            id: (end - length, end) for (id, length), end in zip(lengths.items(), ends, strict=True)
        }

    def __contains__(self, cut_id: str) -> bool:
        return cut_id in self._spans

    def __getitem__(self, cut_id: str) -> np.ndarray:
        return self._labels[slice(*self._spans[cut_id])]

    def at_frames(self, cut_id: str, first: int, count: int) -> np.ndarray:
        """The labels of `count` 50 Hz frames."""
        indices = (np.arange(first, first + count) * self.rate // FRAME_RATE).astype(np.int64)
        labels = self[cut_id].take(indices, mode="clip")
        if labels.max() >= self.num_clusters:
            raise UserError(
                f"Cut {cut_id} has the label {labels.max()}, but {self.origin} states "
                f"{self.num_clusters} clusters. {self._remedy}"
            )
        return labels

    def check_covers(self, cuts: CutTable) -> None:
        """Refuse labels that were made for other audio, or at another rate than they state."""
        if missing := [cut_id for cut_id in cuts.ids if cut_id not in self]:
            raise UserError(f"{self.origin} has no labels for the cuts {some_of(missing)}. {self._remedy}")
        counts = np.array([end - start for start, end in map(self._spans.__getitem__, cuts.ids)])
        seconds = cuts.samples / SAMPLE_RATE
        for row in np.flatnonzero(abs(counts / self.rate - seconds) > _LENGTH_SLACK):
            raise UserError(
                f"Cut {cuts.ids[row]} lasts {seconds[row]:.2f} s, but its {counts[row]} labels in "
                f"{self.origin} cover {counts[row] / self.rate:.2f} s at {self.rate:g} Hz. {self._remedy}"
            )
