"""Muon (Jordan et al., 2024) for the encoder's matrices, and AdamW for all other weights.

torch's Muon takes one matrix at a time, cannot split `qkv`, and computes in bf16 even where that is slow.
"""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from earful.errors import UserError
from earful.optim.adamw import AdamWConfig, adamw

_MOMENTUM = 0.95
_POLYNOMIAL = (3.4445, -4.775, 2.0315)
_ITERATIONS = 5
_RMS_OF_ADAMW = 0.2  # Liu et al. (2025). With updates of this size, AdamW's rate and decay carry over.


@dataclass(frozen=True)
class MuonConfig(AdamWConfig):
    """AdamW"""


def muon(config: MuonConfig, groups: list[dict[str, nn.Parameter]]) -> torch.optim.Optimizer:
    if not any(_is_matrix(name, weight) for group in groups for name, weight in group.items()):
        raise UserError("Muon is for the encoder's matrices, and none is trained. Give --optimizer adamw.")
    return adamw(config, groups, Muon)


def _is_matrix(name: str, weight: Tensor) -> bool:
    """Those of the linear maps. Tables of positions and LoRA's factors have other names."""
    return weight.dim() == 2 and name.startswith("backbone.encoder.") and name.endswith(".weight")


def orthogonalise(x: Tensor) -> Tensor:
    """For (count, rows, columns): bring each matrix's singular values near 1, by Newton–Schulz iteration."""
    if x.size(1) > x.size(2):
        return orthogonalise(x.mT).mT
    x = x / torch.linalg.matrix_norm(x, keepdim=True).clamp(min=1e-20)
    x = x.bfloat16() if x.is_cuda and torch.cuda.is_bf16_supported(including_emulation=False) else x
    first, third, fifth = _POLYNOMIAL
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=third, alpha=fifth), x, beta=first)
    return x.float()


class Muon(torch.optim.AdamW):
    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        gradients = {}
        for group in self.param_groups:
            alike: dict[tuple[Any, ...], list[Tensor]] = defaultdict(list)
            for name, weight in zip(group["param_names"], group["params"], strict=True):
                if _is_matrix(name, weight) and weight.grad is not None:
                    alike[3 if name.endswith(".qkv.weight") else 1, weight.shape].append(weight)
                    gradients[weight] = weight.grad
            for (parts, _), weights in alike.items():
                self._update(weights, parts, group["lr"], group["weight_decay"])
        for weight in gradients:
            weight.grad = None  # So that AdamW passes over it.
        super().step()
        for weight, gradient in gradients.items():
            weight.grad = gradient

    def _update(self, weights: list[Tensor], parts: int, lr: float, weight_decay: float) -> None:
        """The weights have one shape, and each consists of so many matrices."""
        for weight in weights:
            if not self.state[weight]:  # AdamW loads no state without a step.
                self.state[weight] = {"momentum": torch.zeros_like(weight), "step": torch.zeros(())}
        momenta = [self.state[weight]["momentum"] for weight in weights]
        gradients = [weight.grad for weight in weights if weight.grad is not None]
        torch._foreach_mul_(momenta, _MOMENTUM)
        torch._foreach_add_(momenta, gradients)
        nesterov = torch.stack(torch._foreach_add(gradients, momenta, alpha=_MOMENTUM))
        matrices = nesterov.view(parts * len(weights), -1, nesterov.size(2))
        updates = orthogonalise(matrices).reshape(nesterov.shape).contiguous()
        size = _RMS_OF_ADAMW * math.sqrt(max(matrices.shape[1:]))
        torch._foreach_mul_(weights, 1 - lr * weight_decay)
        torch._foreach_add_(weights, updates.unbind(), alpha=-lr * size)
