"""Phone alignments, and how much clusters say about them (Hsu et al., 2021, section IV-D)."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from earful.batch import FRAME_WINDOW, SAMPLE_RATE
from earful.data.cuts import CutTable
from earful.data.labels import LabelStore
from earful.errors import UserError
from earful.text.files import TextReader

Segment = tuple[float, float, str]  # Start, end, phone
Alignments = dict[str, list[Segment]]  # By cut id.


def read_alignments(path: Path, cuts: CutTable) -> Alignments:
    alignments = read_ctm(path)
    if alignments.keys().isdisjoint(cuts.ids):
        raise UserError(f"No id in {path} is that of a cut, such as {cuts.ids[0]}. Check the file.")
    return alignments


def read_ctm(path: Path) -> Alignments:
    if not path.is_file():
        raise UserError(f"The phone alignments {path} do not exist. Check the path.")
    alignments: Alignments = defaultdict(list)
    reader = TextReader()
    for number, line in reader.lines(path):
        if not line.strip() or line.startswith(";;"):
            continue
        try:
            cut_id, _, start, duration, phone = line.split()[:5]
            begin, length = (float(time.replace(",", ".")) for time in (start, duration))
            if not (math.isfinite(begin + length) and length >= 0):
                raise ValueError
            alignments[cut_id].append((begin, begin + length, phone))
        except ValueError:
            raise UserError(f"{path}, line {number}: expected id, channel, start, duration, phone.") from None
    return alignments


def phones_of_frames(
    segments: Iterable[Segment], frames: int, rate: float, names: Sequence[str]
) -> np.ndarray:
    """A frame has the phone at its centre, as an index into `names`, or else -1."""
    centres = np.arange(frames) / rate + FRAME_WINDOW / SAMPLE_RATE / 2
    phones = np.full(frames, -1)
    for start, end, phone in segments:
        phones[slice(*np.searchsorted(centres, (start, end)))] = names.index(phone)
    return phones


def phone_scores(labels: LabelStore, alignments: Alignments) -> dict[str, float]:
    aligned = [cut_id for cut_id in alignments if cut_id in labels]
    names = sorted({phone for cut_id in aligned for _, _, phone in alignments[cut_id]})
    joint = np.zeros((len(names), labels.num_clusters))
    for cut_id in aligned:
        phones = phones_of_frames(alignments[cut_id], len(labels[cut_id]), labels.rate, names)
        count_pairs(joint, phones, labels[cut_id])
    if joint.any(1).sum() < 2:
        raise UserError("The --phones file gives the labelled frames fewer than two phones. Check its times.")
    return {
        "pnmi": pnmi(joint),
        "phone_purity": float(joint.max(0).sum() / joint.sum()),
        "cluster_purity": float(joint.max(1).sum() / joint.sum()),
        "aligned_cuts": len(aligned),
    }


def count_pairs(joint: np.ndarray, phones: np.ndarray, clusters: np.ndarray) -> None:
    """Add to `joint`, (phones, clusters). Frames that no phone covers are left out."""
    np.add.at(joint, (phones[phones >= 0], clusters[phones >= 0]), 1)


def pnmi(joint: np.ndarray) -> float:
    """Phone-normalised mutual information: I(phone; cluster) / H(phone)."""
    return 1 + (entropy(joint.sum(0)) - entropy(joint)) / entropy(joint.sum(1))


def entropy(counts: np.ndarray) -> float:
    shares = counts[counts > 0] / counts.sum()
    return float(-(shares * np.log(shares)).sum())
