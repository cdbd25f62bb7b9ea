"""The features that are clustered: MFCC, or a layer of a trained model."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torchaudio.compliance import kaldi
from torchaudio.functional import compute_deltas

from earful.audio.reading import Clip
from earful.batch import FRAME_WINDOW, SAMPLE_RATE
from earful.config.model import load_backbone
from earful.errors import UserError
from earful.experiment.checkpoint import weights_identity
from earful.inference import Inference, InferenceConfig
from earful.interop.sources import open_model
from earful.layers.padding import standardise_over_time
from earful.models.backbone import Backbone
from earful.runtime.prefetch import prefetch
from earful.runtime.world import Place

_CHUNK_SECONDS = 40.0
_MFCC_HOP = 160  # Samples.
_MFCC_BLOCK = 30_000  # Frames.
_LIFTER = 22  # Kaldi's.
_NEIGHBOUR = 2  # In frames of 10 ms.


@dataclass(frozen=True)
class Features:
    extract: Callable[[Iterable[Clip]], Iterator[Tensor]]  # Each clip's (frames, width).
    rate: int
    source: dict[str, Any]  # What info.json says about them.


def refuse_model_flags(inference: InferenceConfig, lacking: str) -> None:
    """For features that no model computes. --device cpu passes, as MFCC are computed on the CPU."""
    idle = [name for name in inference.rules() if name != "device" or inference.device == "cuda"]
    inference.refuse(idle, lacking)


def mfcc_features(workers: int, normalize: bool = False) -> Features:
    compute = _normalised_mfcc if normalize else _mfcc
    return Features(partial(prefetch, compute, workers=workers), 100, _source("mfcc", normalize))


def _cepstra(clip: Clip) -> Tensor:
    """(13, frames)"""
    audio = torch.from_numpy(np.pad(clip.read(), (0, max(0, FRAME_WINDOW - clip.samples))))
    # An hour's spectra would take gigabytes. Each frame reads only its own window, so blocks give the same.
    step = _MFCC_BLOCK * _MFCC_HOP
    starts = range(0, len(audio) - FRAME_WINDOW + 1, step)
    blocks = (audio[None, start : start + step + FRAME_WINDOW - _MFCC_HOP] for start in starts)
    return torch.cat(
        [kaldi.mfcc(block, sample_frequency=SAMPLE_RATE, use_energy=False) for block in blocks]
    ).T


def _mfcc(clip: Clip) -> Tensor:
    """With deltas and double deltas, as in HuBERT's first iteration."""
    cepstra = _cepstra(clip)
    deltas = compute_deltas(cepstra)
    return torch.cat([cepstra, deltas, compute_deltas(deltas)]).T.contiguous()


def _normalised_mfcc(clip: Clip) -> Tensor:
    """The mean and the higher cepstra say more about the speaker than about the phone.

    Deltas are too small to count in a distance, so a frame is set beside its neighbours instead.
    """
    cepstra = _cepstra(clip).T
    lifter = 1 + _LIFTER / 2 * torch.sin(torch.pi * torch.arange(cepstra.size(1)) / _LIFTER)
    cepstra = (cepstra - cepstra.mean(0)) / lifter.sqrt()
    frames = torch.arange(len(cepstra))[:, None] + torch.tensor([-_NEIGHBOUR, 0, _NEIGHBOUR])
    return cepstra[frames.clamp(0, len(cepstra) - 1)].flatten(1)


def model_features(
    checkpoint: Path,
    layer: int | Literal["middle"] | None,
    config: InferenceConfig,
    device: torch.device,
    normalize: bool = False,
    place: Place | None = None,
) -> Features:
    backbone = load_backbone(open_model(checkpoint))
    layers = backbone.encoder.num_layers
    layer = (layers + 1) // 2 if layer == "middle" else layer
    if layer and abs(layer) > layers:
        raise UserError(f"--layer {layer} is beyond the {layers} layers or stacks of {checkpoint}.")
    if layer and layer < 0:
        layer += layers + 1
    return backbone_features(backbone, layer, config, device, normalize, place)


def backbone_features(
    backbone: Backbone,
    layer: int | None,
    config: InferenceConfig,
    device: torch.device,
    normalize: bool = False,
    place: Place | None = None,
) -> Features:
    weights = weights_identity(weight.cpu() for weight in backbone.state_dict().values())
    source = _source("model", normalize) | {"layer": layer, "weights": weights}
    inference = Inference(backbone, config, device, _CHUNK_SECONDS, layer, place or Place())

    def extract(clips: Iterable[Clip]) -> Iterator[Tensor]:
        for frames in inference.features(clips):
            yield standardise_over_time(frames[None], None)[0] if normalize else frames

    return Features(extract, inference.frame_rate, source)


def _source(kind: str, normalize: bool) -> dict[str, Any]:
    return {"features": kind, "normalize_features": True} if normalize else {"features": kind}
