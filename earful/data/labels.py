"""Frame labels, found by cut id, and whether they suit the cuts."""

import hashlib
from typing import Any

import numpy as np

from earful.batch import FRAME_RATE, SAMPLE_RATE
from earful.data.cuts import CutTable
from earful.data.index import key_of
from earful.errors import UserError, some_of

DTYPE = np.dtype("<u2")
MOST_CLUSTERS = 2**16
_SCAN_BLOCK, _SCANNED_BLOCKS = 2**16, 2**9  # About 90 h. Beyond that, a file is sampled.
_MOST_FOR_ONE_LABEL = 0.9
_LENGTH_SLACK = 0.03  # Seconds. A feature's window leaves the last few milliseconds without a label.


def parse_labels(text: str) -> np.ndarray | None:
    """`None` unless the text is storable whole numbers between spaces."""
    try:
        labels = np.array(text.split(), dtype=np.int64)
    except (ValueError, AttributeError, OverflowError):
        return None
    return labels.astype(DTYPE) if ((labels >= 0) & (labels < MOST_CLUSTERS)).all() else None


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
        remedy: str,
        audio_keys: np.ndarray | None = None,
    ) -> None:
        """`labels` holds those of all cuts end to end, in the order of `lengths`, as `audio_keys` has."""
        self._labels, self.info, self.origin, self._remedy = labels, info, origin, remedy
        self.num_clusters: int = info["num_clusters"]
        self.rate: float = info["label_rate"]
        self.identity: str = info["identity"]
        keys = np.fromiter(map(key_of, lengths), np.int64, len(lengths))
        counts = np.fromiter(lengths.values(), np.int64, len(lengths))
        order = keys.argsort()
        self._keys, self._counts, self._ends = keys[order], counts[order], counts.cumsum()[order]
        self._audio_keys = np.zeros_like(keys) if audio_keys is None else audio_keys[order]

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
            self._check_audio(cuts)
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
                "audio may be silent, or the model that made them collapsed. Mend that, and label again."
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

    def _check_audio(self, cuts: CutTable) -> None:
        then, now = self._audio_keys[self._place(cuts.numbers("id_key"))], cuts.numbers("audio_key")
        if stale := cuts.ids[(then != now) & (then != 0) & (now != 0)]:
            raise UserError(
                f"The audio of the cuts {some_of(stale)} has changed since the labels in {self.origin} were "
                f"made. {self._remedy}"
            )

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
