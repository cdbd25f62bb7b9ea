"""Linear maps of (batch, time, channels): plain, and with a low-rank update (LoRA, Hu et al., 2022)."""

import math
from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from earful.layers.convolution import convolve_time

_WORTH_REORDERING = 2**18 if torch.backends.mkldnn.is_available() else math.inf  # Weights


class Linear(nn.Linear):
    """With the best kernel for the device."""

    def forward(self, x: Tensor) -> Tensor:
        if _convolution_is_faster(x, self.weight):
            return convolve_time(x, self.weight[..., None], self.bias)
        return super().forward(x)


def _convolution_is_faster(x: Tensor, weight: Tensor) -> bool:
    """torch gives products to MKL, which has half oneDNN's speed on AMD's CPUs.

    It gives pointwise convolutions to oneDNN, but on one thread to a kernel that is slower than either.
    """
    plain_fp32 = x.is_cpu and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    eager = not torch.compiler.is_compiling()
    return plain_fp32 and weight.numel() >= _WORTH_REORDERING and eager and torch.get_num_threads() > 1


def small_linear(inputs: int, outputs: int, bias: bool = True) -> Linear:
    """With BERT's first weights."""
    linear = Linear(inputs, outputs, bias)
    if not linear.weight.is_meta:  # There it draws nothing, and takes milliseconds.
        nn.init.normal_(linear.weight, std=0.02)
    if bias:
        nn.init.zeros_(linear.bias)
    return linear


class LoraLinear(Linear):
    """y = Wx + BAx. W keeps its name, so a plain model's weights load into it."""

    def __init__(self, plain: nn.Linear, rank: int) -> None:
        super().__init__(plain.in_features, plain.out_features, device="meta")
        self.weight = plain.weight
        self.bias = plain.bias
        bound = plain.in_features**-0.5
        self.lora_a = nn.Parameter(torch.empty(rank, plain.in_features).uniform_(-bound, bound))
        self.lora_b = nn.Parameter(torch.zeros(plain.out_features, rank))

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x) + F.linear(F.linear(x, self.lora_a), self.lora_b)


def is_lora(name: str) -> bool:
    return name.endswith((".lora_a", ".lora_b"))


def merge_lora(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The weights of the plain model that computes the same."""
    merged = {name: weight for name, weight in weights.items() if not is_lora(name)}
    for linear in {name.rpartition(".")[0] for name in weights if is_lora(name)}:
        a = weights[f"{linear}.lora_a"].float()
        b = weights[f"{linear}.lora_b"].float()
        merged[f"{linear}.weight"] = weights[f"{linear}.weight"].float().addmm(b, a)
    return merged
