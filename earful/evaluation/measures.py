"""A sample's features, and every measure of one layer that the sample allows."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.cluster import MiniBatchKMeans
from torch import Tensor
from torchaudio.compliance import kaldi

from earful.batch import FRAME_RATE, SAMPLE_RATE
from earful.errors import UserError
from earful.evaluation.linear import Rate, accuracy, character_error_rate
from earful.evaluation.phones import count_pairs, entropy, pnmi
from earful.evaluation.sample import CLUSTERS, Sample
from earful.experiment.quality import Metrics
from earful.inference import EVERY_LAYER, Inference, InferenceConfig
from earful.layers.padding import extend_with_edges
from earful.models.backbone import Backbone

_CHUNK_SECONDS = 40.0
_MEL_BINS = 80
_MOST_ROWS = 20_000  # That the effective rank is computed from.


def layers_of_cuts(
    backbone: Backbone, sample: Sample, config: InferenceConfig, device: torch.device
) -> Iterator[tuple[Tensor, ...]]:
    """For each cut, each layer's (frames, width), on the host."""
    features = Inference(backbone, config, device, _CHUNK_SECONDS, EVERY_LAYER).features(sample.clips())
    for id, count, frames in zip(sample.cuts.ids, sample.frames.tolist(), features, strict=True):
        if not frames.isfinite().all():
            raise UserError(f"The features of cut {id} are not finite, so the model cannot be probed.")
        # All models are measured on the same 50 Hz frames. Some end a frame or two early.
        frames = frames.repeat_interleave(backbone.frontend.stride, 0)
        frames = extend_with_edges(frames[None], None, 0, count - len(frames))[0]
        yield frames.cpu().split(list(backbone.encoder.layer_dims), dim=1)


def filter_banks(sample: Sample) -> list[Tensor]:
    """Every other frame of 100 Hz is centred where the model's are."""
    return [
        kaldi.fbank(
            torch.from_numpy(clip.read())[None], num_mel_bins=_MEL_BINS, sample_frequency=SAMPLE_RATE
        )[::2]
        for clip in sample.clips()
    ]


def measure(sample: Sample, features: Sequence[Tensor], device: torch.device, stride: int = 1) -> Metrics:
    """`features` has each cut's (frames, width), with each of the model's frames `stride` times."""
    frames = torch.cat(list(features)).to(device)
    rows = frames.split(sample.frames.tolist())
    clusters = cluster(frames)
    metrics = Metrics()
    for name, matrix in (("effective_rank", frames), ("rankme_t", torch.stack([row.sum(0) for row in rows]))):
        if len(matrix) > matrix.size(1):  # Otherwise it would measure the sample.
            metrics[name] = effective_rank(matrix)
    metrics["cluster_use"] = cluster_use(clusters)
    if sample.has_phones:
        phones = np.concatenate(sample.phones)
        joint = np.zeros((phones.max() + 1, CLUSTERS))
        count_pairs(joint, phones, clusters)
        metrics["pnmi"] = pnmi(joint)
    for name, rate in _rates(sample, frames, rows, stride):
        metrics |= {name: rate.value, f"{name}_interval": rate.interval}
    return metrics


def _rates(sample: Sample, frames: Tensor, rows: Sequence[Tensor], stride: int) -> Iterator[tuple[str, Rate]]:
    speakers = sorted(set(sample.speakers))

    def seconds_and_speaker(row: int) -> tuple[Tensor, Tensor]:
        parts = rows[row].tensor_split(max(1, len(rows[row]) // FRAME_RATE))
        speaker = torch.full((len(parts),), speakers.index(sample.speakers[row]), device=frames.device)
        return torch.stack([part.mean(0) for part in parts]), speaker

    def frames_and_phones(row: int) -> tuple[Tensor, Tensor]:
        phones = torch.from_numpy(sample.phones[row]).to(frames.device)
        return rows[row][phones >= 0], phones[phones >= 0]

    def frames_and_text(row: int) -> tuple[Tensor, str]:
        """Each repeat of a frame gets channels of its own, so that it can spell a letter of its own."""
        places = F.one_hot(torch.arange(len(rows[row]), device=frames.device) % stride, stride)
        return (places[:, :, None] * rows[row][:, None]).flatten(1), sample.texts[row]

    if sample.speaker_split:
        yield "speaker_accuracy", accuracy(*sample.speaker_split.examples(seconds_and_speaker))
    if sample.phone_split:
        yield "phone_accuracy", accuracy(*sample.phone_split.examples(frames_and_phones))
    if sample.text_split:
        yield "cer", character_error_rate(*sample.text_split.examples(frames_and_text))
    if sample.abx:
        yield from ((f"abx_{kind}", rate) for kind, rate in sample.abx.errors(frames).items())


def effective_rank(rows: Tensor) -> float:
    """RankMe (Garrido et al., 2023): the perplexity of the singular values."""
    rows = rows[:: math.ceil(len(rows) / _MOST_ROWS)].double()
    singular = torch.linalg.eigvalsh((rows.T @ rows).cpu()).clamp(min=0).sqrt()
    return math.exp(entropy(singular.numpy()))


def cluster(frames: Tensor) -> np.ndarray:
    kmeans = MiniBatchKMeans(
        CLUSTERS,
        batch_size=2000,
        n_init=1,
        max_iter=5,
        max_no_improvement=None,
        reassignment_ratio=0,
        random_state=0,
    )
    return kmeans.fit_predict(frames.cpu().numpy())


def cluster_use(clusters: np.ndarray) -> float:
    """The perplexity of their sizes, as a share of their number."""
    return math.exp(entropy(np.bincount(clusters))) / CLUSTERS
