"""A CTC head (Graves et al., 2006), with its searches."""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch.nn.functional as F
from torch import Tensor, nn

from earful.data.vocabulary import BLANK
from earful.objectives.prefixes import BEAM_WIDTH_NATS, EMPTY, Prefixes, best


def frames_needed(tokens: Sequence[int]) -> int:
    """A repeated token needs a blank between its copies."""
    return len(tokens) + int(np.count_nonzero(np.diff(tokens) == 0))


class CtcHead(nn.Module):
    def __init__(self, width: int, vocabulary_size: int) -> None:
        super().__init__()
        self.output = nn.Linear(width, vocabulary_size)

    def forward(self, hidden: Tensor) -> Tensor:
        """Log probabilities, in float32."""
        return self.output(hidden).float().log_softmax(-1)

    def loss(self, hidden: Tensor, tokens: Tensor, frames: list[int], token_counts: list[int]) -> Tensor:
        return F.ctc_loss(self(hidden).transpose(0, 1), tokens, frames, token_counts, BLANK, "sum")  # type: ignore[arg-type]

    def greedy_search(self, hidden: Tensor) -> tuple[list[int], int]:
        """(frames, width) -> the tokens, and the number of frames that emit none."""
        path = self(hidden).argmax(-1).cpu()
        tokens = path.unique_consecutive()
        return tokens[tokens != BLANK].tolist(), int((path == BLANK).sum())

    def beam_search(self, hidden: Tensor, beam: int) -> list[int]:
        """Prefix search: a hypothesis scores the sum over its alignments."""
        prefixes = Prefixes()
        # prefix -> log probability of its alignments that end in [a blank, its last token]
        hypotheses = {EMPTY: [0.0, -math.inf]}
        for frame in self(hidden).cpu().numpy():
            likely = [
                token
                for token in np.argsort(-frame)[:beam].tolist()
                if frame[token] > frame.max() - BEAM_WIDTH_NATS
            ]
            grown: dict[int, list[float]] = defaultdict(lambda: [-math.inf, -math.inf])
            for prefix, (on_blank, on_token) in hypotheses.items():
                either, last = np.logaddexp(on_blank, on_token), prefixes.last(prefix, 1)[0]
                grown[prefix][0] = either + float(frame[BLANK])
                grown[prefix][1] = np.logaddexp(grown[prefix][1], on_token + float(frame[last]))
                for token in filter(lambda token: token != BLANK, likely):
                    longer = grown[prefixes.extend(prefix, token)]
                    longer[1] = np.logaddexp(
                        longer[1], (on_blank if token == last else either) + float(frame[token])
                    )
            kept = best({prefix: np.logaddexp.reduce(ends) for prefix, ends in grown.items()}, beam)
            hypotheses = {prefix: grown[prefix] for prefix in kept}
        return prefixes.tokens(next(iter(hypotheses)))
