"""Frame labels, found by cut id, and whether they suit the cuts."""

import hashlib
from typing import Any

import numpy as np

from earful.batch import FRAME_RATE, SAMPLE_RATE
from earful.data.columns import Columns, Writer, open_columns
from earful.data.cuts import CutTable
from earful.data.index import key_of
from earful.errors import UserError, some_of

DTYPE = np.dtype("<u2")
MOST_CLUSTERS = 2**16
_SCAN_BLOCK, _SCANNED_BLOCKS = 2**16, 2**9  # About 90 h. Beyond that, a file is sampled.
_CUTS_AT_ONCE = 2**21
_TABLE = ("keys", "counts", "ends", "audio_keys")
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
    table = open_columns(None, "", lambda writer: write_table(writer, lengths), origin)
    return LabelStore(
        labels, table, info | {"identity": hashlib.sha256(labels.data).hexdigest()[:16]}, origin, remedy
    )


def write_table(writer: Writer, lengths: dict[str, int], audio_keys: np.ndarray | None = None) -> None:
    """Where each cut's labels are, if they lie end to end in the order of `lengths` and `audio_keys`."""
    keys = np.fromiter(map(key_of, lengths), np.int64, len(lengths))
    counts = np.fromiter(lengths.values(), np.int64, len(lengths))
    order = keys.argsort()
    audio_keys = np.zeros_like(keys) if audio_keys is None else audio_keys
    for name, column in zip(_TABLE, (keys, counts, counts.cumsum(), audio_keys), strict=True):
        writer.add(name, column[order])


class LabelStore:
    def __init__(
        self, labels: np.ndarray, table: Columns, info: dict[str, Any], origin: str, remedy: str
    ) -> None:
        """`labels` lie end to end, and `table` comes from `write_table`. The last two are for messages."""
        self._labels = labels
        self.info = info
        self.origin = origin
        self._remedy = remedy
        self.num_clusters: int = info["num_clusters"]
        self.rate: float = info["label_rate"]
        self.identity: str = info["identity"]
        self._table = table
        self._keys, self._counts, self._ends, self._audio_keys = map(table.numbers, _TABLE)

    def __contains__(self, cut_id: str) -> bool:
        key = key_of(cut_id)
        return bool(self._keys[self._place(key)] == key)

    def __getitem__(self, cut_id: str) -> np.ndarray:
        key = key_of(cut_id)
        place = self._place(key)
        if self._keys[place] != key:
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
            self._check_cuts(cuts)
        sampled = len(self._labels) // (_SCAN_BLOCK * _SCANNED_BLOCKS)
        counts = np.zeros(MOST_CLUSTERS, dtype=np.int64)
        for first in range(0, len(self._labels), _SCAN_BLOCK * (1 + sampled)):
            counts += np.bincount(self._labels[first : first + _SCAN_BLOCK], minlength=MOST_CLUSTERS)
        if counts[self.num_clusters :].any():
            for cuts in splits:
                for cut_id in cuts.ids:
                    self._in_range(cut_id)
        share = counts.max() / counts.sum()
        if share > _MOST_FOR_ONE_LABEL:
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

    def _check_cuts(self, cuts: CutTable) -> None:
        missing, wrong, stale = (np.zeros(len(cuts), bool) for _ in range(3))
        for first in range(0, len(cuts), _CUTS_AT_ONCE):
            rows = np.arange(first, min(first + _CUTS_AT_ONCE, len(cuts)))
            part = cuts.take(rows)
            keys = part.numbers("id_key")
            order = keys.argsort()  # Searching in order is several times as fast.
            places = np.empty_like(order)
            places[order] = self._place(keys[order])
            counts = self._counts[places]
            missing[rows] = self._keys[places] != keys
            error = abs(counts / self.rate - part.samples / SAMPLE_RATE)
            wrong[rows] = (error > _LENGTH_SLACK + 1 / self.rate) | (counts == 0)
            labelled_audio = self._audio_keys[places]  # 0 where it is not known.
            audio = part.numbers("audio_key")
            stale[rows] = (labelled_audio != audio) & (labelled_audio != 0) & (audio != 0)
        self._table.release()
        if missing.any():
            raise UserError(
                f"{self.origin} has no labels for the cuts {some_of(cuts.ids[missing])}. {self._remedy}"
            )
        if wrong.any():
            row = int((cuts.samples * wrong).argmax())
            count = len(self[cuts.ids[row]])
            seconds = cuts.samples[row] / SAMPLE_RATE
            raise UserError(
                f"The labels of {wrong.sum():,} of {len(cuts):,} cuts in {self.origin} do not fit their "
                f"audio at {self.rate:g} Hz. Cut {cuts.ids[row]} has {count} for {seconds:.2f} "
                f"s, which implies {count / seconds:.0f} Hz. {self._remedy}"
            )
        if stale.any():
            raise UserError(
                f"The audio of the cuts {some_of(cuts.ids[stale])} has changed since the labels in "
                f"{self.origin} were made. {self._remedy}"
            )
