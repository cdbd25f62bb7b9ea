"""A transducer head (Graves, 2012) with a stateless decoder (Ghodsi et al., 2020), and its searches."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from torchaudio.functional import rnnt_loss

from earful.data.vocabulary import BLANK
from earful.objectives.prefixes import BEAM_WIDTH_NATS, EMPTY, Prefixes, best

_MOST_TOKENS_PER_FRAME = 10  # Keeps an untrained model from emitting for ever.
_LOOKAHEAD_FRAMES = 16


class TransducerHead(nn.Module):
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
        """One utterance at a time, and recomputed for the backward pass, so only one joint ever exists."""
        encoded = self.from_encoder(hidden)
        decoded = self._decode(
            F.pad(tokens, (self.context_size, 0), value=BLANK).unfold(1, self.context_size, 1)
        )
        rows = zip(encoded.unbind(), decoded.unbind(), tokens, frames, token_counts, strict=True)
        losses = [
            checkpoint(
                self._utterance_loss, audio[:length], text[: count + 1], ids[:count], use_reentrant=False
            )
            for audio, text, ids, length, count in rows
        ]
        return torch.stack(losses).sum()

    def _utterance_loss(self, encoded: Tensor, decoded: Tensor, tokens: Tensor) -> Tensor:
        logits = self._join(
            encoded[None, :, None], decoded[None, None]
        )  # (1, frames, tokens + 1, vocabulary)
        frames, count = (tokens.new_full((1,), len(part), dtype=torch.int32) for part in (encoded, tokens))
        return rnnt_loss(logits, tokens[None].int(), frames, count, blank=BLANK, reduction="sum")

    def greedy_search(self, hidden: Tensor) -> tuple[list[int], int]:
        """(frames, width) -> the tokens, and the number of frames that emit none."""
        encoded = self.from_encoder(hidden)
        tokens, times, frame = [BLANK] * self.context_size, list[int](), 0
        while frame < len(encoded):
            # Nothing changes until a token is emitted, so several frames can be tried at once.
            decoded = self._decode(torch.tensor(tokens[-self.context_size :], device=hidden.device))
            choices = self._join(encoded[frame : frame + _LOOKAHEAD_FRAMES], decoded).argmax(-1).tolist()
            blanks = next((offset for offset, token in enumerate(choices) if token != BLANK), len(choices))
            frame += blanks
            if blanks < len(choices):
                tokens.append(choices[blanks])
                times.append(frame)
                frame += times[-_MOST_TOKENS_PER_FRAME:].count(frame) == _MOST_TOKENS_PER_FRAME
        return tokens[self.context_size :], len(encoded) - len(set(times))

    def beam_search(self, hidden: Tensor, beam: int) -> list[int]:
        """Frame by frame. Alignments that give the same tokens are summed."""
        prefixes = Prefixes()
        hypotheses = {EMPTY: 0.0}
        for frame in self.from_encoder(hidden):
            emitting, hypotheses = hypotheses, {}
            for _ in range(_MOST_TOKENS_PER_FRAME + 1):
                contexts = [prefixes.last(prefix, self.context_size) for prefix in emitting]
                logits = self._join(frame, self._decode(torch.tensor(contexts, device=hidden.device)))
                scores = logits.log_softmax(-1).cpu().numpy() + np.array(list(emitting.values()))[:, None]
                for prefix, row in zip(emitting, scores, strict=True):
                    hypotheses[prefix] = np.logaddexp(hypotheses.get(prefix, -math.inf), row[BLANK])
                scores[:, BLANK] = -math.inf
                floor, parents = max(hypotheses.values()) - BEAM_WIDTH_NATS, list(emitting)
                top = (
                    divmod(index, scores.shape[1]) for index in np.argsort(-scores, axis=None)[:beam].tolist()
                )
                emitting = {
                    prefixes.extend(parents[i], token): scores[i, token]
                    for i, token in top
                    if scores[i, token] > floor
                }
                if not emitting:
                    break
            hypotheses = best(hypotheses, beam)
        return prefixes.tokens(next(iter(hypotheses)))
