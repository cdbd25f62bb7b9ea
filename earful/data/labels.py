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
from earful.data.index import encoded, key_of
from earful.errors import UserError, some_of

FORMAT_VERSION = 1
_DTYPE = np.dtype("<u2")
MOST_CLUSTERS = 2**16
_SCAN_BLOCK, _SCANNED_BLOCKS = 2**16, 2**9  # About 90 h. Beyond that, a file is sampled.
_MOST_FOR_ONE_LABEL = 0.9
_LENGTH_SLACK = 0.03  # Seconds. A feature's window leaves the last few milliseconds without a label.
_REMEDY = "Run `earful label` on these manifests, or name other labels with --label-dir."


def write_labels(
    folder: Path,
    labelled: Iterable[tuple[str, np.ndarray]],
    info: dict[str, Any],
    centroids: np.ndarray | None = None,
) -> None:
    """Store a stream of (cut id, labels). `info` has at least `num_clusters` and `label_rate`."""
    folder.mkdir(parents=True, exist_ok=True)
    lengths, digest = {}, hashlib.sha256()
    with atomic.replacing(folder / "labels.bin") as scratch:
        with scratch.open("wb") as file:
            for cut_id, labels in labelled:
                packed = labels.astype(_DTYPE).tobytes()
                file.write(packed)
                digest.update(encoded(cut_id) + b"\n" + packed)
                lengths[cut_id] = len(labels)
        # info.json vouches for the other files, so it is absent while they change.
        (folder / "info.json").unlink(missing_ok=True)
    atomic.write_text(folder / "index.json", json.dumps(lengths))
    (folder / "centroids.npy").unlink(missing_ok=True)
    if centroids is not None:
        with atomic.replacing(folder / "centroids.npy") as scratch, scratch.open("wb") as file:
            np.save(file, centroids)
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


def read_centroids(folder: Path) -> np.ndarray:
    read_labels(folder)
    if not (folder / "centroids.npy").is_file():
        raise UserError(f"{folder} has no centroids.npy. Make labels with `earful label`, in a new folder.")
    return np.load(folder / "centroids.npy")


def parse_labels(text: str) -> np.ndarray | None:
    """`None` unless the text is storable whole numbers between spaces."""
    try:
        labels = np.array(text.split(), dtype=np.int64)
    except (ValueError, AttributeError, OverflowError):
        return None
    return labels.astype(_DTYPE) if ((labels >= 0) & (labels < MOST_CLUSTERS)).all() else None


def labels_in_memory(
    by_id: dict[str, np.ndarray], info: dict[str, Any], origin: str, remedy: str
) -> "LabelStore":
    lengths = {cut_id: len(by_id[cut_id]) for cut_id in sorted(by_id)}
    labels = np.concatenate([by_id[cut_id] for cut_id in lengths])
    return LabelStore(
        labels, lengths, info | {"identity": hashlib.sha256(labels.data).hexdigest()[:16]}, origin, remedy
    )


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
        keys = np.fromiter(map(key_of, lengths), np.int64, len(lengths))
        counts = np.fromiter(lengths.values(), np.int64, len(lengths))
        order = keys.argsort()
        self._keys, self._counts, self._ends = keys[order], counts[order], counts.cumsum()[order]

    def __contains__(self, cut_id: str) -> bool:
        key = key_of(cut_id)
        return bool(self._keys[self._place(key)] == key)

    def __getitem__(self, cut_id: str) -> np.ndarray:
        if self._keys[place := self._place(key := key_of(cut_id))] != key:
            raise KeyError(cut_id)
        return self._labels[self._ends[place] - self._counts[place] : self._ends[place]]

    def covers(self, cuts: CutTable) -> np.ndarray:
        keys = cuts.numbers("id_key")
        return self._keys[self._place(keys)] == keys

    def at_frames(self, cut_id: str, first: int, count: int) -> np.ndarray:
        """The labels of `count` 50 Hz frames."""
        indices = (np.arange(first, first + count) * self.rate // FRAME_RATE).astype(np.int64)
        return self._in_range(cut_id).take(indices, mode="clip")

    def check_usable(self, *splits: CutTable) -> None:
        """Refuse labels that would train silently and teach nothing."""
        for cuts in splits:
            self._check_lengths(cuts)
        sampled = isinstance(self._labels, np.memmap) and len(self._labels) // (_SCAN_BLOCK * _SCANNED_BLOCKS)
        counts = np.zeros(MOST_CLUSTERS, dtype=np.int64)
        for first in range(0, len(self._labels), _SCAN_BLOCK * (1 + sampled)):
            counts += np.bincount(self._labels[first : first + _SCAN_BLOCK], minlength=MOST_CLUSTERS)
        if counts[self.num_clusters :].any():
            for cuts in splits:
                for cut_id in cuts.ids:
                    self._in_range(cut_id)
        if (share := counts.max() / counts.sum()) > _MOST_FOR_ONE_LABEL:
            raise UserError(
                f"Nearly all labels in {self.origin} are the same: {share:.1%} are {counts.argmax()}. The "
                "audio may be silent, or the model that made them collapsed. Check those, and label again."
            )

    def _place(self, keys: Any) -> Any:
        return self._keys[:-1].searchsorted(keys)

    def _in_range(self, cut_id: str) -> np.ndarray:
        labels = self[cut_id]
        if labels.max(initial=0) >= self.num_clusters:
            raise UserError(
                f"Cut {cut_id} has the label {labels.max()}, which is out of range: {self.origin} states "
                f"{self.num_clusters} clusters. {self._remedy}"
            )
        return labels

    def _check_lengths(self, cuts: CutTable) -> None:
        if missing := cuts.ids[~self.covers(cuts)]:
            raise UserError(f"{self.origin} has no labels for the cuts {some_of(missing)}. {self._remedy}")
        counts = self._counts[self._place(cuts.numbers("id_key"))]
        seconds = cuts.samples / SAMPLE_RATE
        wrong = np.flatnonzero(
            (abs(counts / self.rate - seconds) > _LENGTH_SLACK + 1 / self.rate) | (counts == 0)
        )
        if len(wrong):
            row = wrong[seconds[wrong].argmax()]
            raise UserError(
                f"The labels of {len(wrong):,} of {len(cuts):,} cuts in {self.origin} do not fit their "
                f"audio at {self.rate:g} Hz. Cut {cuts.ids[row]} has {counts[row]} for {seconds[row]:.2f} "
                f"s, which implies {counts[row] / seconds[row]:.0f} Hz. {self._remedy}"
            )
