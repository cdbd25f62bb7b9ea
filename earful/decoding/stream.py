"""Words from live audio: a causal recogniser, and a greedy search that goes on from chunk to chunk."""

import numpy as np
import torch
from torch import Tensor

from earful.audio.arrays import mono_samples
from earful.decoding.words import Word, WordBuilder
from earful.errors import UserError
from earful.models.chunks import Chunks
from earful.models.streaming import FeatureStream
from earful.objectives.recognition.greedy_search import Emission, greedy_transducer_search, tokens_of
from earful.objectives.recognition.recogniser import Recogniser
from earful.objectives.recognition.transducer import TransducerHead
from earful.text.vocabulary import BLANK


class WordStream:
    """It returns each word once: when a space follows it, or a second of silence."""

    def __init__(self, recogniser: Recogniser, head: str, chunks: Chunks) -> None:
        self._features = FeatureStream(recogniser.backbone, chunks)
        self._head = recogniser.heads[head]
        self._spellings = recogniser.vocabulary.spellings
        self._words = WordBuilder(
            recogniser.vocabulary, recogniser.backbone.frame_rate * self._head.upsampling
        )
        self._frames = 0  # The head's, so far.
        self._context = [BLANK] * getattr(self._head, "context_size", 0)  # A transducer's last tokens.
        self._held: Emission | None = None  # A CTC token that may last into the next chunk.
        self._has_ended = False

    def feed(self, audio: np.ndarray | Tensor) -> list[Word]:
        """Take the next samples at 16 kHz, however many, and return the words that they finish."""
        self._advance(torch.tensor(mono_samples(audio, "audio")), is_last=False)
        return self._words.take_finished(self._held.frame if self._held else self._frames)

    def finish(self) -> list[Word]:
        """End the stream, and return its remaining words."""
        self._advance(torch.zeros(0), is_last=True)
        self._has_ended = True
        if self._held:
            self._words.add(self._held)
        return self._words.words

    @torch.no_grad()
    def _advance(self, samples: Tensor, is_last: bool) -> None:
        if self._has_ended:
            raise UserError("This stream is finished. Begin another with model.stream().")
        features = self._features.feed(samples, is_last)
        if not len(features):
            return
        found = [each._replace(frame=self._frames + each.frame) for each in self._search(features)]
        self._frames += self._head.upsampling * len(features)
        if not isinstance(self._head, TransducerHead):
            found = self._joined_across_chunks(found)
        for emission in found:
            self._words.add(emission)

    def _search(self, features: Tensor) -> list[Emission]:
        head = self._head
        if not isinstance(head, TransducerHead):
            return head.greedy_search([features])[0]
        (found,) = head.run_searches([features], [greedy_transducer_search(len(features), self._context)])
        self._context = (self._context + tokens_of(found))[-head.context_size :]
        return found

    def _joined_across_chunks(self, found: list[Emission]) -> list[Emission]:
        """CTC counts a token once, for however many frames it lasts."""
        held, self._held = self._held, None
        if held and found and (found[0].token, found[0].frame) == (held.token, held.frame + held.frames):
            best = max(held.log_probability, found[0].log_probability)
            found[0] = held._replace(frames=held.frames + found[0].frames, log_probability=best)
        elif held:
            found.insert(0, held)
        reaches_the_end = found and found[-1].frame + found[-1].frames == self._frames
        if reaches_the_end and not self._spellings[found[-1].token].isspace():  # A second space does no harm.
            self._held = found.pop()
        return found
