"""The Gumbel-softmax product quantiser of wav2vec 2.0."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from earful.layers.graph import Number
from earful.layers.precision import without_autocast


@dataclass(frozen=True)
class Quantised:
    vectors: Tensor  # (rows, frames, width)
    codes: Tensor  # (rows, frames, groups): the chosen entries, noise included.
    logits: Tensor  # (rows, frames, groups, entries), without noise.


def gumbel_noise(like: Tensor) -> Tensor:
    uniform = torch.rand_like(like).clamp_(min=torch.finfo(like.dtype).tiny)
    return -(-uniform.log()).log()


class GumbelQuantiser(nn.Module):
    def __init__(self, input_dim: int, groups: int, entries: int, width: int) -> None:
        super().__init__()
        self.scorer = nn.Linear(input_dim, groups * entries)
        nn.init.normal_(self.scorer.weight)
        nn.init.zeros_(self.scorer.bias)
        self.codebook = nn.Parameter(torch.rand(groups, entries, width // groups))

    def noise(self, x: Tensor) -> Tensor | None:
        """For `forward`. It is drawn apart, so that a compiled loss can be compared with an eager one."""
        shape = (*x.shape[:-1], *self.codebook.shape[:2])
        return gumbel_noise(x.new_empty(shape, dtype=torch.float32)) if self.training else None

    def forward(self, x: Tensor, noise: Tensor | None, temperature: Number) -> Quantised:
        # The logits reach ±100, where half precision is too coarse to rank them.
        with without_autocast(x.device):
            logits = self.scorer(x.float()).unflatten(-1, self.codebook.shape[:2])
        noisy = logits if noise is None else logits + noise
        codes = noisy.argmax(-1)
        choice = torch.zeros_like(logits).scatter_(-1, codes[..., None], 1.0)
        if self.training:
            soft = (noisy / temperature).softmax(-1)
            choice = choice + (soft - soft.detach())  # Hard forward, soft backward.
        return Quantised(torch.einsum("btgv,gvd->btgd", choice, self.codebook).flatten(2), codes, logits)
