"""A run's labels come from a folder that `earful label` wrote or, as in icefall, from the cuts."""

import hashlib
import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from earful.batch import FRAME_RATE
from earful.data.columns import Writer
from earful.data.index import columns_of_manifests
from earful.data.label_folder import earlier_labels, read_labels
from earful.data.labels import DTYPE, LabelStore, parse_labels, write_table
from earful.data.manifest import read_manifest
from earful.data.splits import SplitConfig, split_manifests
from earful.errors import UserError
from earful.settings import Settings, setting

logger = logging.getLogger(__name__)

USUAL_FOLDER = Path("data/labels")
_ICEFALL_CLASSES = 504  # 500 clusters, and fairseq's 4 special symbols.
_FOR_HUBERT = (
    "--objective hubert, or another with labels",
    lambda settings: hasattr(settings, "num_classes"),
)


@dataclass(frozen=True)
class LabelSource(Settings):
    """Labels"""

    label_dir: Path | None = setting(
        None,
        f"what `earful label` wrote; none: the cuts' custom.kmeans, or else {USUAL_FOLDER}",
        needs=_FOR_HUBERT,
    )
    label_rate: float | None = setting(
        None,
        f"labels per second; none: what the folder states, or {FRAME_RATE} for custom.kmeans",
        above=0,
        needs=_FOR_HUBERT,
    )


def open_labels(
    source: LabelSource, splits: SplitConfig, num_classes: int | None, resumed_data: str | None
) -> LabelStore:
    """`resumed_data` is the identity of a resumed run's labels."""
    train, valid = split_manifests(splits)
    if source.label_dir is None and next(read_manifest(train[0], _kmeans_text), None) is not None:
        return _read_from_cuts(
            train + valid, source.label_rate or FRAME_RATE, num_classes or _ICEFALL_CLASSES
        )
    folder = source.label_dir or USUAL_FOLDER
    if kept := earlier_labels(folder, resumed_data):
        logger.warning(
            f"{folder} has new labels. This run goes on with those that it began with, in {kept}. To train "
            "on the new ones, give another --exp-dir."
        )
        labels = read_labels(kept, "This run began with them. Undo the change, or give another --exp-dir.")
    else:
        labels = read_labels(folder)
    if source.label_rate not in (None, labels.rate):
        raise UserError(
            f"--label-rate is {source.label_rate:g}, but {labels.origin} is at {labels.rate:g} Hz. Leave "
            "the flag out."
        )
    if num_classes and num_classes < labels.num_clusters:
        raise UserError(
            f"--num-classes {num_classes} is below the {labels.num_clusters} clusters of {labels.origin}. "
            "Leave the flag out."
        )
    return labels


def _kmeans_text(cut: dict[str, Any]) -> str | None:
    return (cut.get("custom") or {}).get("kmeans")


def _read_from_cuts(manifests: Sequence[Path], rate: float, num_classes: int) -> LabelStore:
    table = columns_of_manifests(
        manifests, partial(_index_labels, manifests), "custom.kmeans", "index-kmeans"
    )
    info = {"num_clusters": num_classes, "label_rate": rate, "source": {"features": "custom.kmeans"}}
    remedy = "Check --label-rate, --num-classes and the manifests."
    return LabelStore(
        table.numbers("labels", DTYPE), table, info | table.value("about"), "custom.kmeans", remedy
    )


def _index_labels(manifests: Sequence[Path], writer: Writer) -> None:
    stored = writer.scratch()
    lengths: dict[str, int] = {}
    starts: dict[str, int] = {}

    def labels_of(id: str) -> bytes:
        stored.seek(starts[id])
        return stored.read(lengths[id] * DTYPE.itemsize)

    def parse(cut: dict[str, Any]) -> None:
        text = _kmeans_text(cut)
        if text is None:
            return
        labels = parse_labels(text)
        if labels is None:
            raise UserError(f"custom.kmeans of cut {cut['id']} is not whole numbers from 0 to 65,535.")
        id = str(cut["id"])
        if id not in lengths:
            lengths[id] = len(labels)
            starts[id] = stored.seek(0, os.SEEK_END)
            stored.write(labels.data)
        elif labels_of(id) != labels.tobytes():
            raise UserError(f"cut {id} has other labels in another manifest. Keep one of the two.")

    for manifest in manifests:
        for _ in read_manifest(manifest, parse):
            pass
    digest = hashlib.sha256()
    for id in sorted(lengths):
        digest.update(labels_of(id))
    writer.add("labels", stored)
    writer.add("about", {"identity": digest.hexdigest()[:16]})
    write_table(writer, lengths)
