"""How much the labels say about phones (Hsu et al., 2021, section IV-D)."""

from collections import defaultdict
from pathlib import Path

import numpy as np

from earful.batch import FRAME_WINDOW, SAMPLE_RATE
from earful.data.labels import LabelStore
from earful.errors import UserError
from earful.text.files import TextReader

Alignments = dict[str, list[tuple[float, float, str]]]  # cut id -> (start, end, phone)


def read_ctm(path: Path) -> Alignments:
    if not path.is_file():
        raise UserError(f"--phones {path} does not exist. Check the path.")
    alignments: Alignments = defaultdict(list)
    reader = TextReader()
    for number, line in reader.lines(path):
        if not line.strip() or line.startswith(";;"):
            continue
        try:
            cut_id, _, start, duration, phone = line.split()[:5]
            alignments[cut_id].append((float(start), float(start) + float(duration), phone))
        except ValueError:
            raise UserError(f"{path}, line {number}: expected id, channel, start, duration, phone.") from None
    reader.announce_guesses()
    return alignments


def phone_scores(labels: LabelStore, alignments: Alignments) -> dict[str, float]:
    """A frame has the phone at its centre. Frames that no phone covers are left out."""
    counts: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(labels.num_clusters))
    aligned = [cut_id for cut_id in alignments if cut_id in labels]
    for cut_id in aligned:
        centres = np.arange(len(labels[cut_id])) / labels.rate + FRAME_WINDOW / SAMPLE_RATE / 2
        for start, end, phone in alignments[cut_id]:
            within = labels[cut_id][slice(*np.searchsorted(centres, (start, end)))]
            counts[phone] += np.bincount(within, minlength=labels.num_clusters)
    if sum(row.any() for row in counts.values()) < 2:
        raise UserError("The --phones file gives the labelled frames fewer than two phones. Check its times.")
    joint = np.stack(list(counts.values()))
    joint /= joint.sum()
    phone_entropy = _entropy(joint.sum(1))
    return {
        "pnmi": (phone_entropy + _entropy(joint.sum(0)) - _entropy(joint)) / phone_entropy,
        "phone_purity": float(joint.max(0).sum()),
        "cluster_purity": float(joint.max(1).sum()),
        "aligned_cuts": len(aligned),
    }


def _entropy(shares: np.ndarray) -> float:
    shares = shares[shares > 0]
    return float(-(shares * np.log(shares)).sum())
