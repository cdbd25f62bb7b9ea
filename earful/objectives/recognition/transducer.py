"""A transducer head (Graves, 2012) with a stateless decoder (Ghodsi et al., 2020)."""

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from torchaudio.functional import rnnt_loss

from earful.layers.graph import one_graph, to_device
from earful.objectives.recognition.greedy_search import (
    Emission,
    Query,
    TransducerSearch,
    greedy_transducer_search,
)
from earful.text.vocabulary import BLANK


def _joint_budget(device: torch.device) -> int:
    """The elements of the largest tensor of a joint that utterances share. A CPU gains nothing by sharing."""
    return 0 if device.type == "cpu" else 2**28


class TransducerHead(nn.Module):
    upsampling = 1  # As a CTC head has it. This one can emit several tokens at a frame.

    def __init__(self, width: int, vocabulary_size: int, joiner_dim: int, context_size: int) -> None:
        super().__init__()
        self.context_size = context_size
        self.from_encoder = nn.Linear(width, joiner_dim)
        self.embedding = nn.Embedding(vocabulary_size, joiner_dim)
        self.from_context = nn.Linear(context_size * joiner_dim, joiner_dim)
        self.output = nn.Linear(joiner_dim, vocabulary_size)
        # Start with blanks as common as they will be, and with a weak decoder. Otherwise the model first
        # learns to guess the whole text in one frame, and is slow to start listening.
        with torch.no_grad():
            self.output.bias[BLANK] = math.log(3 * vocabulary_size)
            self.embedding.weight.mul_(0.1)

    def _decode(self, contexts: Tensor) -> Tensor:
        """(..., context_size) tokens -> (..., joiner_dim)"""
        return self.from_context(self.embedding(contexts).flatten(-2))

    def _join(self, encoded: Tensor, decoded: Tensor) -> Tensor:
        return self.output((encoded + decoded).tanh()).float()

    def loss(self, hidden: Tensor, tokens: Tensor, frames: list[int], token_counts: list[int]) -> Tensor:
        """Joints are made for a few utterances at a time, and again in the backward pass, to save memory.

        A path can only take a blank or the next token, so the loss needs two scores from each cell of a
        joint. With those, one call of torchaudio's loss serves the whole batch. Each call waits for the GPU.
        """
        longest, most_tokens = max(frames), max(token_counts)
        encoded = self.from_encoder(hidden)
        contexts = F.pad(tokens, (self.context_size, 0), value=BLANK).unfold(1, self.context_size, 1)
        next_tokens = F.pad(tokens, (0, 1), value=BLANK)
        sizes = list(self._group_sizes(frames, token_counts, _joint_budget(hidden.device)))
        bounds = pairwise([0, *accumulate(sizes)])
        groups = zip(bounds, encoded.split(sizes), self._decode(contexts).split(sizes), strict=True)
        scores = []
        for (first, end), audio, text in groups:
            length, count = max(frames[first:end]), max(token_counts[first:end])
            parts = audio[:, :length], text[:, : count + 1], next_tokens[first:end, : count + 1]
            # A slice's strides would each need a graph of their own.
            inputs = [part.clone(memory_format=torch.contiguous_format) for part in parts]
            group_scores = checkpoint(self._path_scores, *inputs, use_reentrant=False)
            scores.append(F.pad(group_scores, (0, 0, 0, most_tokens - count, 0, longest - length)))
        lengths = to_device(np.array([frames, token_counts], dtype=np.int32), hidden.device)
        targets = torch.ones(len(frames), most_tokens, dtype=torch.int32, device=hidden.device)
        return rnnt_loss(
            torch.cat(scores), targets, *lengths, blank=0, reduction="sum", fused_log_softmax=False
        )

    def _group_sizes(self, frames: list[int], token_counts: list[int], budget: int) -> Iterator[int]:
        depth, first = max(self.output.weight.shape), 0
        for end in range(1, len(frames)):
            rows = slice(first, end + 1)
            if (end + 1 - first) * max(frames[rows]) * (max(token_counts[rows]) + 1) * depth > budget:
                yield end - first
                first = end
        yield len(frames) - first

    @one_graph()
    def _path_scores(self, encoded: Tensor, decoded: Tensor, next_tokens: Tensor) -> Tensor:
        """(utterances, frames, tokens + 1, 2): the log probabilities of a blank and of the next token."""
        logits = self._join(encoded[:, :, None], decoded[:, None])
        # A sum, as a gather's backward pass would write the whole joint once more.
        is_next = next_tokens[:, None, :, None] == torch.arange(logits.size(3), device=logits.device)
        chosen = torch.stack([logits[..., BLANK], logits.where(is_next, 0).sum(3)], dim=3)
        return chosen - logits.logsumexp(3, keepdim=True)

    def greedy_search(self, rows: Sequence[Tensor]) -> list[list[Emission]]:
        """Each row is an utterance's (frames, width)."""
        searches = [greedy_transducer_search(len(row), [BLANK] * self.context_size) for row in rows]
        return self.run_searches(rows, searches)

    def run_searches(self, rows: Sequence[Tensor], searches: list[TransducerSearch]) -> list[list[Emission]]:
        """Run one search for each utterance, and score the queries of all in one pass."""
        encoded = self.from_encoder(torch.cat(list(rows)))
        starts = [0, *accumulate(map(len, rows))]
        results: dict[int, list[Emission]] = {}
        answers: dict[int, np.ndarray | None] = dict.fromkeys(range(len(rows)))
        while answers:
            queries = {}
            for row, answer in answers.items():
                try:
                    frames, contexts = searches[row].send(answer)  # type: ignore[arg-type]
                    queries[row] = [starts[row] + frame for frame in frames], contexts
                except StopIteration as end:
                    results[row] = end.value
            scores = self._score_queries(encoded, list(queries.values())) if queries else []
            answers = dict(zip(queries, scores, strict=True))
        return [results[row] for row in range(len(rows))]

    def _score_queries(self, encoded: Tensor, queries: list[Query]) -> list[np.ndarray]:
        pairs = []  # Of a frame, and a row of `all_contexts`.
        all_contexts: list[list[int]] = []
        ends = []
        for frames, contexts in queries:
            pairs += [(frame, len(all_contexts) + n) for frame in frames for n in range(len(contexts))]
            all_contexts += contexts
            ends.append(len(pairs))
        frame_rows, context_rows = to_device(np.array(pairs), encoded.device).unbind(1)
        decoded = self._decode(to_device(np.array(all_contexts), encoded.device))
        logits = self._join(encoded[frame_rows], decoded[context_rows])
        return np.split(logits.log_softmax(-1).cpu().numpy(), ends[:-1])
