"""All that a sample allows, measured on one layer's features."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from earful.batch import FRAME_RATE
from earful.evaluation.geometry import CLUSTERS, cluster, cluster_use, effective_rank
from earful.evaluation.linear import Rate, accuracy, character_error_rate
from earful.evaluation.phones import count_pairs, pnmi
from earful.evaluation.sample import Sample
from earful.experiment.quality import Metrics


def measure(sample: Sample, features: Sequence[Tensor], device: torch.device) -> Metrics:
    """`features` has each cut's (frames, width)."""
    frames = torch.cat(list(features)).to(device)
    rows, clusters, metrics = frames.split(sample.frames.tolist()), cluster(frames), Metrics()
    for name, matrix in (("effective_rank", frames), ("rankme_t", torch.stack([row.sum(0) for row in rows]))):
        if len(matrix) > matrix.size(1):  # Otherwise it would measure the sample.
            metrics[name] = effective_rank(matrix)
    metrics["cluster_use"] = cluster_use(clusters)
    if sample.has_phones:
        phones = np.concatenate(sample.phones)
        count_pairs(joint := np.zeros((phones.max() + 1, CLUSTERS)), phones, clusters)
        metrics["pnmi"] = pnmi(joint)
    for name, rate in _rates(sample, frames, rows):
        metrics |= {name: rate.value, f"{name}_interval": rate.interval}
    return metrics


def _rates(sample: Sample, frames: Tensor, rows: Sequence[Tensor]) -> Iterator[tuple[str, Rate]]:
    speakers = sorted(set(sample.speakers))

    def seconds_and_speaker(row: int) -> tuple[Tensor, Tensor]:
        parts = rows[row].tensor_split(max(1, len(rows[row]) // FRAME_RATE))
        speaker = torch.full((len(parts),), speakers.index(sample.speakers[row]), device=frames.device)
        return torch.stack([part.mean(0) for part in parts]), speaker

    def frames_and_phones(row: int) -> tuple[Tensor, Tensor]:
        phones = torch.from_numpy(sample.phones[row]).to(frames.device)
        return rows[row][phones >= 0], phones[phones >= 0]

    for name, split, examples in (
        ("speaker_accuracy", sample.speaker_split, seconds_and_speaker),
        ("phone_accuracy", sample.phone_split, frames_and_phones),
    ):
        if split:
            yield name, accuracy(*(list(map(examples, part)) for part in split))
    if sample.text_split:
        yield (
            "cer",
            character_error_rate(
                *([(rows[row], sample.texts[row]) for row in part] for part in sample.text_split)
            ),
        )
    if sample.abx:
        yield from ((f"abx_{kind}", rate) for kind, rate in sample.abx.errors(frames).items())
