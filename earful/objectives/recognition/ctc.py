"""A CTC head (Graves et al., 2006), with its searches."""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from earful.layers.graph import one_graph
from earful.objectives.recognition.prefixes import BEAM_WIDTH_NATS, EMPTY, Prefixes, best
from earful.text.vocabulary import BLANK


def frames_needed(tokens: Sequence[int]) -> int:
    """A repeated token needs a blank between its copies."""
    return len(tokens) + int(np.count_nonzero(np.diff(tokens) == 0))


class CtcHead(nn.Module):
    def __init__(self, width: int, vocabulary_size: int) -> None:
        super().__init__()
        self.output = nn.Linear(width, vocabulary_size)

    @one_graph()
    def forward(self, hidden: Tensor) -> Tensor:
        """Log probabilities, in float32."""
        return self.output(hidden).float().log_softmax(-1)

    def loss(self, hidden: Tensor, tokens: Tensor, frames: list[int], token_counts: list[int]) -> Tensor:
        scores = self(hidden).transpose(0, 1)
        if torch.are_deterministic_algorithms_enabled():  # CUDA's backward pass adds in no fixed order.
            scores, tokens = scores.cpu(), tokens.cpu()
        return F.ctc_loss(scores, tokens, frames, token_counts, BLANK, "sum").to(hidden.device)  # type: ignore[arg-type]

    def log_probabilities(self, rows: Sequence[Tensor]) -> Sequence[Tensor]:
        """Each utterance's (frames, width) -> its (frames, vocabulary), on the host."""
        return self(torch.cat(list(rows))).cpu().split([len(row) for row in rows])

    def greedy_search(self, rows: Sequence[Tensor]) -> list[tuple[list[int], int]]:
        """Each utterance's (frames, width) -> its tokens, and the number of frames that emit none."""
        results = []
        for path in self(torch.cat(list(rows))).argmax(-1).cpu().split([len(row) for row in rows]):
            tokens = path.unique_consecutive()
            results.append((tokens[tokens != BLANK].tolist(), int((path == BLANK).sum())))
        return results

    def beam_search(self, rows: Sequence[Tensor], beam: int) -> list[list[int]]:
        return [self._prefix_search(scores.numpy(), beam) for scores in self.log_probabilities(rows)]

    @staticmethod
    def _prefix_search(scores: np.ndarray, beam: int) -> list[int]:
        """A hypothesis scores the sum over its alignments."""
        prefixes = Prefixes()
        # prefix -> log probability of its alignments that end in [a blank, its last token]
        hypotheses = {EMPTY: [0.0, -math.inf]}
        for frame in scores:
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
