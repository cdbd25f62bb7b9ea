"""A CTC head (Graves et al., 2006)."""

import operator
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from earful.layers.graph import one_graph
from earful.objectives.recognition.ctc_loss import ctc_loss
from earful.objectives.recognition.greedy_search import Emission, emissions_along


def frames_needed(tokens: Sequence[int]) -> int:
    """A repeated token needs a blank between its copies."""
    return len(tokens) + sum(map(operator.eq, tokens, tokens[1:]))


class CtcHead(nn.Module):
    """It emits `upsampling` frames for each that it reads, as 25 a second are too few for fast speech."""

    def __init__(self, width: int, vocabulary_size: int, upsampling: int = 1) -> None:
        super().__init__()
        self.upsampling = upsampling
        self.output = nn.Linear(width, vocabulary_size * upsampling)  # A token's rows lie together.

    @one_graph()
    def forward(self, hidden: Tensor) -> Tensor:
        """Log probabilities, in float32."""
        logits = self.output(hidden)
        if self.upsampling > 1:
            logits = logits.unflatten(-1, (-1, self.upsampling)).transpose(-1, -2).flatten(-3, -2)
        return logits.float().log_softmax(-1)

    def loss(self, hidden: Tensor, tokens: Tensor, frames: list[int], token_counts: list[int]) -> Tensor:
        scores = self(hidden).transpose(0, 1)
        frames = [self.upsampling * count for count in frames]
        if torch.are_deterministic_algorithms_enabled():  # CUDA's backward pass adds in no fixed order.
            scores = scores.cpu()
            tokens = tokens.cpu()
        return ctc_loss(scores, tokens, frames, token_counts).to(hidden.device)

    def log_probabilities(self, rows: Sequence[Tensor]) -> Sequence[Tensor]:
        """Each utterance's (frames, width) -> its (frames, vocabulary), on the host."""
        return self(torch.cat(list(rows))).cpu().split([self.upsampling * len(row) for row in rows])

    def greedy_search(self, rows: Sequence[Tensor]) -> list[list[Emission]]:
        """Each row is an utterance's (frames, width)."""
        best = self(torch.cat(list(rows))).max(-1)
        lengths = [self.upsampling * len(row) for row in rows]
        paths, scores = (part.detach().cpu().split(lengths) for part in (best.indices, best.values))
        return [emissions_along(path.numpy(), own.numpy()) for path, own in zip(paths, scores, strict=True)]
