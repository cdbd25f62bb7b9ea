"""A recogniser and a search, from clips to words."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from earful.audio.reading import Clip
from earful.audio.voice_activity import detect, runs_of
from earful.batch import FRAME_HOP, FRAME_RATE, SAMPLE_RATE
from earful.config.model import load_recogniser
from earful.data.splits import LONGEST_UNCUT
from earful.decoding.ctc_search import Candidates, candidates, ctc_beam_search, prefix_search
from earful.decoding.language_model import LanguageModel
from earful.decoding.lm_scorer import LmScorer, Weights
from earful.decoding.stream import WordStream
from earful.decoding.transducer_search import transducer_beam_search
from earful.decoding.words import Word, words_of
from earful.errors import UserError
from earful.experiment.checkpoint import Checkpoint, longest_transcribed
from earful.inference import Inference, InferenceConfig, StreamedInference
from earful.models.backbone import Backbone
from earful.models.chunks import Chunks, StreamConfig
from earful.models.streaming import chunks_for
from earful.objectives.recognition.ctc import CtcHead
from earful.objectives.recognition.greedy_search import Emission, tokens_of
from earful.runtime.prefetch import prefetch
from earful.runtime.world import Place, join
from earful.settings import setting
from earful.text.rule import is_unspaced
from earful.text.vocabulary import BLANK, Vocabulary

logger = logging.getLogger(__name__)

_SHORTEST_CHUNK, _LONGEST_CHUNK = 4.0, 40.0  # Seconds
_LITTLE_SPEECH = 1 / 3
_BEAM, _BEAM_WITH_LM = 8, 20
_UNTUNED = Weights(lm_weight=1.0, word_score=0.0, unknown_score=0.0)


def _lm_setting(help: str, untuned: float, **rules: Any) -> Any:
    help = f"{help}; none: as --tune-on chooses, or else {untuned:g}"
    return setting(None, help, needs=("--lm", lambda settings: settings.lm), **rules)


@dataclass(frozen=True)
class SearchConfig(StreamConfig):
    """The search"""

    decoding_method: str | None = setting(
        None,
        "none: greedy_search, or beam_search with --lm; the last is icefall's name for beam_search",
        choices=("greedy_search", "beam_search", "modified_beam_search"),
    )
    head: str | None = setting(
        None, "none: the transducer, if there is one and no --lm", choices=("ctc", "transducer")
    )
    beam_size: int | None = setting(
        None,
        f"hypotheses kept; none: {_BEAM}, or {_BEAM_WITH_LM} with --lm",
        at_least=1,
        needs=("--decoding-method beam_search", lambda settings: settings.method != "greedy_search"),
    )
    lm: Path | None = setting(
        None, "a language model of words or characters, for the CTC head: an ARPA file or a KenLM binary"
    )
    lm_weight: float | None = _lm_setting("weight of its log10 probabilities", _UNTUNED.lm_weight, at_least=0)
    word_score: float | None = _lm_setting("added for each of its words or characters", _UNTUNED.word_score)
    unknown_score: float | None = _lm_setting("added for each that it does not know", _UNTUNED.unknown_score)
    chunk_duration: float | None = setting(
        None,
        "longer audio is run in chunks of at most so many seconds; none: as long as the longest "
        f"fine-tuning cut, within {_SHORTEST_CHUNK:g} to {_LONGEST_CHUNK:g}",
        at_least=1,
    )

    @property
    def method(self) -> str:
        return self.decoding_method or ("beam_search" if self.lm else "greedy_search")

    @property
    def beam(self) -> int:
        return self.beam_size or (_BEAM_WITH_LM if self.lm else _BEAM)

    @property
    def fixed_weights(self) -> dict[str, float]:
        """Those that have a value, which tuning leaves alone."""
        return {name: getattr(self, name) for name in Weights._fields if getattr(self, name) is not None}

    def check(self) -> None:
        if self.lm and (self.head == "transducer" or self.decoding_method == "greedy_search"):
            raise UserError(
                "--lm works with the CTC head and a beam search. Leave out --head and --decoding-method."
            )


class Utterance(NamedTuple):
    """All that a search with a language model needs of a clip."""

    frames: list[Candidates]
    unspaced: bool
    greedy: str  # The hypothesis without the language model.

    @classmethod
    def of(cls, scores: Tensor, vocabulary: Vocabulary, beam: int) -> Self:
        greedy = vocabulary.decode(scores.argmax(-1).unique_consecutive().tolist())
        return cls(list(candidates(scores.numpy(), beam)), is_unspaced(greedy), greedy)


class Hypothesis(NamedTuple):
    text: str
    without_lm: str = ""  # With a language model, the greedy one too, which then costs nothing.


class LmSearch:
    def __init__(self, model: LanguageModel, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        # A scorer remembers what it has looked up, so each serves many utterances.
        self._scorer = lru_cache(2)(partial(LmScorer, model, vocabulary))

    def __call__(self, utterance: Utterance, weights: Weights, beam: int) -> list[Emission]:
        return prefix_search(utterance.frames, beam, self._scorer(weights, utterance.unspaced))


class Transcriber:
    def __init__(
        self,
        checkpoint: Checkpoint,
        path: Path,
        search: SearchConfig,
        inference: InferenceConfig,
        backbone: Backbone | None = None,
    ) -> None:
        """A `backbone` runs in place of the checkpoint's, on the device where it is."""
        self.search = search
        device = backbone.mask_vector.device if backbone else join(Place(), inference.device).device
        self._recogniser = load_recogniser(checkpoint, path)
        self._recogniser.backbone = backbone or self._recogniser.backbone
        self._recogniser.to(device)
        self.head = "ctc" if search.lm else search.head or next(iter(self._recogniser.heads))
        if self.head not in self._recogniser.heads:
            raise UserError(
                f"{path} has no {self.head} head. Fine-tune with --use-{self.head} 1, or leave the flag out."
            )
        self.vocabulary = self._recogniser.vocabulary
        self.frame_rate = self._recogniser.backbone.frame_rate * self._recogniser.heads[self.head].upsampling
        self.lm = LanguageModel(search.lm, self.vocabulary) if search.lm else None
        self.weights = _UNTUNED._replace(**search.fixed_weights)
        self.lm_search = LmSearch(self.lm, self.vocabulary) if self.lm else None
        self._kept: dict[Clip, Utterance] = {}
        longest = longest_transcribed(checkpoint) or _LONGEST_CHUNK
        chunk = search.chunk_duration or min(max(longest, _SHORTEST_CHUNK), _LONGEST_CHUNK)
        self._inference_config = inference
        self.chunks = self._choose_chunks() if search.streams else None
        self._inference: Inference | StreamedInference = (
            StreamedInference(self._recogniser.backbone, self.chunks)
            if self.chunks
            else Inference(self._recogniser.backbone, inference, device, chunk)
        )

    def _choose_chunks(self) -> Chunks:
        whole = "a model that is not streamed"
        self.search.refuse(["chunk_duration"], whole)
        self._inference_config.refuse(["max_duration"], whole)
        if self._inference_config.precision != "fp32":
            self._inference_config.refuse(["precision"], whole)
        return chunks_for(self._recogniser.backbone, self.search)

    def stream(self) -> WordStream:
        if self.search.method != "greedy_search":
            raise UserError("A live stream is searched greedily. Leave out --lm and --decoding-method.")
        return WordStream(self._recogniser, self.head, self._choose_chunks())

    def transcribe(self, clips: Iterable[Clip]) -> Iterator[Hypothesis]:
        if self.lm_search:
            for utterance in self._utterances(clips):
                found = self.lm_search(utterance, self.weights, self.search.beam)
                yield Hypothesis(self.vocabulary.decode(tokens_of(found)), utterance.greedy)
        else:
            for found in self.emissions(clips):
                yield Hypothesis(self.vocabulary.decode(tokens_of(found)))

    def words(self, clips: Sequence[Clip], keep_non_speech: bool = False) -> Iterator[list[Word]]:
        """Each clip's words, with times from its start. Of a long clip, the model hears only the speech."""
        if keep_non_speech:
            stretches = [[clip] for clip in clips]
        else:
            stretches = list(prefetch(self._speech_in, clips, Place().cores()))
        found = self.emissions(chain.from_iterable(stretches))
        for clip, own in zip(clips, stretches, strict=True):
            words = []
            for stretch, emissions in zip(own, islice(found, len(own)), strict=True):
                first = (stretch.start - clip.start) * self.frame_rate // SAMPLE_RATE
                shifted = (emission._replace(frame=first + emission.frame) for emission in emissions)
                words += words_of(shifted, self.vocabulary, self.frame_rate)
            yield words

    def _speech_in(self, clip: Clip) -> list[Clip]:
        """Each stretch starts on one of the model's frames, so that the times are exact."""
        if clip.samples <= LONGEST_UNCUT * SAMPLE_RATE:
            return [clip]
        is_speech = detect(clip).is_speech
        stretches = []
        for first, last in runs_of(is_speech):
            start = (first - first % (FRAME_RATE // self.frame_rate)) * FRAME_HOP
            end = clip.samples if last == len(is_speech) else last * FRAME_HOP
            stretches.append(replace(clip, start=clip.start + start, samples=end - start))
        if is_speech.mean() < _LITTLE_SPEECH:
            logger.warning(
                f"Only {is_speech.mean():.0%} of a recording of {clip.samples / SAMPLE_RATE:,.0f} s is "
                "speech. To transcribe the rest too, as for song, give --keep-non-speech 1."
            )
        return stretches

    def emissions(self, clips: Iterable[Clip]) -> Iterator[list[Emission]]:
        """Each clip's best hypothesis."""
        if self.lm_search:
            for utterance in self._utterances(clips):
                yield self.lm_search(utterance, self.weights, self.search.beam)
        else:
            for rows in self._inference.features_by_batch(clips):
                yield from self._search_without_lm(rows)

    @torch.no_grad()
    def _search_without_lm(self, rows: list[Tensor]) -> list[list[Emission]]:
        head = self._recogniser.heads[self.head]
        if self.search.method == "greedy_search":
            return head.greedy_search(rows)
        if isinstance(head, CtcHead):
            return ctc_beam_search(head, rows, self.search.beam)
        return transducer_beam_search(head, rows, self.search.beam)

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
                scores[:, silent] = -torch.inf
                scores[:, BLANK] = blank
                yield scores

    def keep(self, clips: list[Clip]) -> list[Utterance]:
        """The recogniser will not run over these clips again."""
        self._kept |= dict(zip(clips, self._utterances(clips), strict=True))
        return [self._kept[clip] for clip in clips]

    def _utterances(self, clips: Iterable[Clip]) -> Iterator[Utterance]:
        if not self._kept:
            return self._run(clips)
        clips = list(clips)
        new = self._run(clip for clip in clips if clip not in self._kept)
        return (self._kept.get(clip) or next(new) for clip in clips)

    def _run(self, clips: Iterable[Clip]) -> Iterator[Utterance]:
        for scores in self.log_probabilities(clips):
            yield Utterance.of(scores, self.vocabulary, self.search.beam)
