"""icefall's running model average."""

import torch
from torch import Tensor, nn


class ModelAverage:
    """The mean of the weights, sampled every `period` updates since the run began. It lives on the CPU."""

    def __init__(self, period: int) -> None:
        self.period = period
        self.samples = 0
        self.weights: dict[str, Tensor] = {}

    def sample(self, model: nn.Module, updates: int) -> None:
        if not self.period or updates % self.period:
            return
        self.samples += 1
        for name, weight in model.state_dict().items():
            if self.samples == 1 or not weight.is_floating_point():
                self.weights[name] = weight.to("cpu", copy=True)
            else:
                self.weights[name].lerp_(weight.to(torch.device("cpu")), 1 / self.samples)
