"""What a model costs to run, and how fast a device does such work."""

import time
from dataclasses import dataclass
from typing import Self

import torch
from torch.utils.flop_counter import FlopCounterMode

from earful.batch import SAMPLE_RATE
from earful.config.model import BackboneSettings
from earful.runtime.device import choose_dtype
from earful.training.trial import wait_for

_CLIP_SECONDS = 10
_MATRIX_SIZE = {"cpu": 1024, "cuda": 8192}
# The share of a large matrix product's speed that a model reaches. Only the CPU's is measured.
_EFFICIENCY = {"cpu": 0.6, "cuda": 0.3}


@dataclass(frozen=True)
class Cost:
    """Floating-point operations of a forward pass, for each second of audio."""

    up_to: list[float]  # For each layer: from the audio to its output.
    parameters: int

    @classmethod
    def of(cls, settings: BackboneSettings) -> Self:
        with torch.device("meta"):
            backbone = (
                settings.build().to("meta").eval()
            )  # With the tables that a front end makes on the CPU.
            audio = torch.zeros(1, _CLIP_SECONDS * SAMPLE_RATE)
        with torch.no_grad(), FlopCounterMode(display=False) as counter:
            up_to = [counter.get_total_flops() / _CLIP_SECONDS for _ in backbone.each_layer(audio, None)]
        return cls(up_to, sum(parameter.numel() for parameter in backbone.parameters()))

    @property
    def layers(self) -> int:
        return len(self.up_to)

    @property
    def whole(self) -> float:
        return self.up_to[-1]


def operations_per_second(device: torch.device) -> float:
    size = _MATRIX_SIZE[device.type]
    dtype = choose_dtype("auto" if device.type == "cuda" else "fp32", device)
    matrix = torch.ones(size, size, dtype=dtype, device=device)
    seconds = []
    for _ in range(8):
        began = time.perf_counter()
        matrix @ matrix
        wait_for(device)
        seconds.append(time.perf_counter() - began)
    return _EFFICIENCY[device.type] * 2 * size**3 / min(seconds)
