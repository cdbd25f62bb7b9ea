"""A sample's features: every layer of a backbone from one pass, and filter banks to compare them with."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torchaudio.compliance import kaldi

from earful.batch import SAMPLE_RATE
from earful.errors import UserError
from earful.evaluation.sample import Sample
from earful.inference import EVERY_LAYER, Inference, InferenceConfig
from earful.models.backbone import Backbone

_CHUNK_SECONDS = 40.0
_MEL_BINS = 80


def layers_of_cuts(
    backbone: Backbone, sample: Sample, config: InferenceConfig, device: torch.device
) -> Iterator[tuple[Tensor, ...]]:
    """For each cut, each layer's (frames, width), on the host."""
    features = Inference(backbone, config, device, _CHUNK_SECONDS, EVERY_LAYER).features(sample.clips())
    for id, frames in zip(sample.cuts.ids, features, strict=True):
        if not frames.isfinite().all():
            raise UserError(f"The features of cut {id} are not finite, so the model cannot be probed.")
        yield frames.cpu().split(list(backbone.encoder.layer_dims), dim=1)


def filter_banks(sample: Sample) -> list[Tensor]:
    """Every other frame of 100 Hz is centred where the model's are."""
    return [
        kaldi.fbank(
            torch.from_numpy(clip.read())[None], num_mel_bins=_MEL_BINS, sample_frequency=SAMPLE_RATE
        )[::2]
        for clip in sample.clips()
    ]
