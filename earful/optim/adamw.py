"""AdamW, with the settings of wav2vec 2.0 and HuBERT."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from earful.errors import UserError
from earful.settings import Settings, setting


@dataclass(frozen=True)
class AdamWConfig(Settings):
    """AdamW"""

    lr: float = setting(5e-4, "peak learning rate", above=0, at_most=1e30)
    adam_betas: tuple[float, ...] = setting((0.9, 0.98), "decay of the two moments", at_least=0, below=1)
    adam_eps: float = setting(1e-6, "added to the denominator", above=0)
    weight_decay: float = setting(0.01, "decoupled weight decay", at_least=0)
    decay_vectors: bool = setting(
        True,
        "also decay biases, gains and other vectors",
        needs=("--weight-decay above 0", lambda s: s.weight_decay),
    )

    def check(self) -> None:
        if len(self.adam_betas) != 2:
            raise UserError("--adam-betas takes two numbers, as in 0.9,0.98.")


def adamw(
    config: AdamWConfig,
    groups: list[dict[str, nn.Parameter]],
    kind: type[torch.optim.AdamW] = torch.optim.AdamW,
) -> torch.optim.Optimizer:
    first, second = config.adam_betas
    parts: list[dict[str, Any]] = []
    for group in groups:
        spared = {name for name, p in group.items() if p.dim() < 2 and not config.decay_vectors}
        decayed = [(name, p) for name, p in group.items() if name not in spared]
        undecayed = [(name, p) for name, p in group.items() if name in spared]
        for named, decay in ((decayed, config.weight_decay), (undecayed, 0.0)):
            if named:
                parts.append({"params": named, "weight_decay": decay})
    return kind(
        parts,
        lr=config.lr,
        betas=(first, second),
        eps=config.adam_eps,
        weight_decay=config.weight_decay,
        fused=not any(parameter.is_meta for group in groups for parameter in group.values()),
    )
