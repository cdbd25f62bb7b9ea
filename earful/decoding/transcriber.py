"""A recogniser and a search, from clips to words."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from earful.audio.reading import Clip
from earful.build.model import load_recogniser
from earful.config import Settings, setting
from earful.decoding.language_model import LanguageModelSearch
from earful.errors import UserError
from earful.experiment.checkpoint import Checkpoint
from earful.inference import Inference, InferenceConfig
from earful.objectives.recognition.ctc import CtcHead
from earful.runtime.world import Place, join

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
        "hypotheses kept; none: 8, or 100 with --lm",
        at_least=1,
        needs=("--decoding-method beam_search", lambda settings: settings.decoding_method != "greedy_search"),
    )
    lm: Path | None = setting(None, "a word language model for the CTC head: an ARPA file or a KenLM binary")
    lm_weight: float = setting(1.0, "weight of its log10 probabilities", at_least=0, needs=_WITH_LM)
    word_score: float = setting(0.0, "added for each word", needs=_WITH_LM)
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
        self._lm = search.lm and LanguageModelSearch(
            search.lm, recogniser.vocabulary, search.beam_size or 100, search.lm_weight, search.word_score
        )
        longest = checkpoint["data"].get("transcripts", {}).get("longest_seconds", _LONGEST_CHUNK)
        chunk = search.chunk_duration or min(max(longest, _SHORTEST_CHUNK), _LONGEST_CHUNK)
        self._inference = Inference(recogniser.backbone, inference, device, chunk)

    def transcribe(self, clips: Iterable[Clip]) -> Iterator[str]:
        for rows in self._inference.features_by_batch(clips):
            yield from self._words(rows)

    @torch.no_grad()
    def _words(self, rows: list[Tensor]) -> list[str]:
        head = self._recogniser.heads[self.head]
        if self._lm:
            assert isinstance(head, CtcHead)
            return [self._lm(scores) if len(scores) else "" for scores in head.log_probabilities(rows)]
        if self.search.decoding_method == "greedy_search":
            found = [tokens for tokens, _ in head.greedy_search(rows)]
        else:
            found = head.beam_search(rows, self.search.beam_size or 8)
        return [self._recogniser.vocabulary.decode(tokens) for tokens in found]
