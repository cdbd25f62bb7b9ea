"""The features that are clustered: MFCC, or a layer of a trained model."""

import hashlib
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

from earful.batch import FRAME_RATE, FRAME_WINDOW, SAMPLE_RATE
from earful.build import load_backbone
from earful.data.audio import Clip
from earful.errors import UserError
from earful.inference import Inference, InferenceConfig
from earful.interop.sources import open_model
from earful.prefetch import prefetch

_CHUNK_SECONDS = 40.0


@dataclass(frozen=True)
class Features:
    extract: Callable[[Iterable[Clip]], Iterator[Tensor]]  # Each clip's (frames, width).
    rate: int
    source: dict[str, Any]  # What info.json says about them.


def mfcc_features(workers: int) -> Features:
    """13 Kaldi MFCC with deltas and double deltas, as in HuBERT's first iteration."""
    return Features(partial(prefetch, _mfcc, workers=workers), 100, {"features": "mfcc"})


def _mfcc(clip: Clip) -> Tensor:
    audio = np.pad(clip.read(), (0, max(0, FRAME_WINDOW - clip.samples)))
    cepstra = kaldi.mfcc(torch.from_numpy(audio)[None], sample_frequency=SAMPLE_RATE, use_energy=False).T
    deltas = compute_deltas(cepstra)
    return torch.cat([cepstra, deltas, compute_deltas(deltas)]).T.contiguous()


def model_features(
    checkpoint: Path, layer: int | Literal["middle"] | None, config: InferenceConfig, device: torch.device
) -> Features:
    backbone = load_backbone(open_model(checkpoint))
    layers = backbone.encoder.num_layers
    layer = (layers + 1) // 2 if layer == "middle" else layer
    if layer and layer > layers:
        raise UserError(f"--layer {layer} is beyond the {layers} layers or stacks of {checkpoint}. Lower it.")
    digest = hashlib.sha256()
    for weight in backbone.state_dict().values():
        digest.update(weight.numpy().tobytes())
    source = {"features": "model", "layer": layer, "weights": digest.hexdigest()[:16]}
    return Features(Inference(backbone, config, device, _CHUNK_SECONDS, layer).features, FRAME_RATE, source)
