"""A recogniser and a search, from clips to words."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import groupby
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from earful.audio.reading import Clip
from earful.config.model import load_recogniser
from earful.decoding.ctc_search import Candidates, candidates, ctc_beam_search, prefix_search
from earful.decoding.language_model import LanguageModel
from earful.decoding.lm_scorer import LmScorer, Weights
from earful.decoding.transducer_search import transducer_beam_search
from earful.errors import UserError
from earful.experiment.checkpoint import Checkpoint
from earful.inference import Inference, InferenceConfig
from earful.objectives.recognition.ctc import CtcHead
from earful.objectives.recognition.greedy_search import Emission, tokens_of
from earful.runtime.world import Place, join
from earful.settings import Settings, setting
from earful.text.spacing import is_unspaced
from earful.text.vocabulary import BLANK

_SHORTEST_CHUNK, _LONGEST_CHUNK = 4.0, 40.0
_WITH_LM = ("--lm", lambda settings: settings.lm)


@dataclass(frozen=True)
class SearchConfig(Settings):
    """The search"""

    decoding_method: str = setting(
        "greedy_search",
        "the last is icefall's name for beam_search, which --lm implies",
        choices=("greedy_search", "beam_search", "modified_beam_search"),
    )
    head: str | None = setting(
        None, "none: the transducer, if there is one and no --lm", choices=("ctc", "transducer")
    )
    beam_size: int | None = setting(
        None,
        "hypotheses kept; none: 8, or 20 with --lm",
        at_least=1,
        needs=("--decoding-method beam_search", lambda settings: settings.decoding_method != "greedy_search"),
    )
    lm: Path | None = setting(
        None, "a language model of words or characters, for the CTC head: an ARPA file or a KenLM binary"
    )
    lm_weight: float = setting(1.0, "weight of its log10 probabilities", at_least=0, needs=_WITH_LM)
    word_score: float = setting(0.0, "added for each of its words or characters", needs=_WITH_LM)
    unknown_score: float = setting(0.0, "added for each that it does not know", needs=_WITH_LM)
    chunk_duration: float | None = setting(
        None,
        "longer audio is run in chunks of at most so many seconds; none: as long as the longest "
        f"fine-tuning cut, within {_SHORTEST_CHUNK:g} to {_LONGEST_CHUNK:g}",
        at_least=1,
    )

    @classmethod
    def from_flags(cls, given: Mapping[str, Any]) -> Self:
        implied = {"decoding_method": "beam_search", "head": "ctc"} if given.get("lm") else {}
        return super().from_flags({**implied, **given})

    def check(self) -> None:
        if self.lm and (self.head == "transducer" or self.decoding_method == "greedy_search"):
            raise UserError(
                "--lm works with the CTC head and a beam search. Leave out --head and --decoding-method."
            )


class Transcriber:
    def __init__(
        self, checkpoint: Checkpoint, path: Path, search: SearchConfig, inference: InferenceConfig
    ) -> None:
        self.search = search
        device = join(Place(), inference.device).device
        self._recogniser = recogniser = load_recogniser(checkpoint, path).to(device)
        self.head = search.head or next(iter(recogniser.heads))
        if self.head not in recogniser.heads:
            raise UserError(
                f"{path} has no {self.head} head. Fine-tune with --use-{self.head} 1, or leave the flag out."
            )
        self.vocabulary = recogniser.vocabulary
        self.lm = LanguageModel(search.lm, self.vocabulary) if search.lm else None
        self.weights = Weights(search.lm_weight, search.word_score, search.unknown_score)
        self._scorer = lru_cache(2)(partial(LmScorer, self.lm, self.vocabulary)) if self.lm else None
        longest = checkpoint["data"].get("transcripts", {}).get("longest_seconds", _LONGEST_CHUNK)
        chunk = search.chunk_duration or min(max(longest, _SHORTEST_CHUNK), _LONGEST_CHUNK)
        self._inference = Inference(recogniser.backbone, inference, device, chunk)

    def transcribe(self, clips: Iterable[Clip]) -> Iterator[str]:
        return (self.vocabulary.decode(tokens_of(found)) for found in self.emissions(clips))

    def emissions(self, clips: Iterable[Clip]) -> Iterator[list[Emission]]:
        if self.lm:
            yield from (self.lm_search(frames, self.weights) for frames in self.candidates(clips))
            return
        head = self._recogniser.heads[self.head]
        for rows in self._inference.features_by_batch(clips):
            with torch.no_grad():
                if self.search.decoding_method == "greedy_search":
                    found = head.greedy_search(rows)
                elif isinstance(head, CtcHead):
                    found = ctc_beam_search(head, rows, self.search.beam_size or 8)
                else:
                    found = transducer_beam_search(head, rows, self.search.beam_size or 8)
            yield from found

    def log_probabilities(self, clips: Iterable[Clip]) -> Iterator[Tensor]:
        """Of the CTC head. Tokens that write nothing count as the blank, which one of them may really be."""
        head = self._recogniser.ctc
        assert head
        silent = [id for id, spelling in enumerate(self.vocabulary.spellings) if not spelling]
        for rows in self._inference.features_by_batch(clips):
            with torch.no_grad():
                batch = head.log_probabilities(rows)
            for scores in batch:
                blank = scores[:, silent].logsumexp(-1)
                scores[:, silent], scores[:, BLANK] = -torch.inf, blank
                yield scores

    def candidates(self, clips: Iterable[Clip]) -> Iterator[list[Candidates]]:
        """All that `lm_search` needs of each clip."""
        return (list(candidates(scores.numpy(), self._lm_beam)) for scores in self.log_probabilities(clips))

    def lm_search(
        self, frames: list[Candidates], weights: Weights, widest: float = math.inf
    ) -> list[Emission]:
        assert self._scorer
        greedy = self.vocabulary.decode(token for token, _ in groupby(next(iter(frame)) for frame in frames))
        return prefix_search(
            frames, int(min(self._lm_beam, widest)), self._scorer(weights, is_unspaced(greedy))
        )

    @property
    def _lm_beam(self) -> int:
        return self.search.beam_size or 20
