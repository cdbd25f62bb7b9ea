"""The search with a language model, and its tuning: `python -m benchmarks.search MODEL DEV_CUTS LM`.

A weak recogniser is the hard case, since it leaves many tokens in doubt. Times are those of one core.
"""

import argparse
import time
from collections.abc import Callable, Sequence
from itertools import cycle, groupby
from pathlib import Path

import torch
from torch import Tensor

from earful.data.cuts import read_cuts
from earful.decoding.arpa import load_model
from earful.decoding.language_model import LanguageModel
from earful.decoding.lm_scorer import Weights
from earful.decoding.transcriber import LmSearch, SearchConfig, Transcriber, Utterance
from earful.decoding.tuning import Tuner
from earful.inference import InferenceConfig
from earful.interop.sources import open_model
from earful.objectives.recognition.greedy_search import tokens_of
from earful.text.edits import count_errors
from earful.text.rule import BOUNDARY
from earful.text.vocabulary import BLANK, Vocabulary

_BEAM = 20
_WEIGHTS = Weights(lm_weight=1.0, word_score=0.0, unknown_score=0.0)
_NOISE = 0.5  # Nats, in each copy of the scores.

Search = Callable[[Tensor], list[int]]


def _greedy(scores: Tensor) -> list[int]:
    return scores.argmax(-1).unique_consecutive().tolist()


def _flashlight(lm: Path, vocabulary: Vocabulary) -> Search:
    """Its search in C++, which writes only the model's words."""
    from flashlight.lib.text import decoder

    kenlm, words, _, _ = load_model(lm)
    space = vocabulary.tokens.index(BOUNDARY)
    trie = decoder.Trie(len(vocabulary.tokens), space)
    for id, word in enumerate(words):
        if spelling := vocabulary.encode(word):
            trie.insert(spelling, id, kenlm.score(kenlm.start(True), id)[1])
    trie.smear(decoder.SmearingMode.MAX)
    options = decoder.LexiconDecoderOptions(
        _BEAM, _BEAM, 25, _WEIGHTS.lm_weight, 0, -torch.inf, 0, True, decoder.CriterionType.CTC
    )
    search = decoder.LexiconDecoder(options, trie, kenlm, space, BLANK, 0, [], False)

    def run(scores: Tensor) -> list[int]:
        scores = scores.contiguous()
        path = search.decode(scores.data_ptr(), *scores.shape)[0].tokens
        return [token for token, _ in groupby(path)]

    return run


def compare(rows: Sequence[Tensor], texts: Sequence[str], vocabulary: Vocabulary, lm: Path) -> None:
    search = LmSearch(LanguageModel(lm, vocabulary), vocabulary)
    field: dict[str, Search] = {
        "Earful": lambda scores: tokens_of(search(Utterance.of(scores, vocabulary, _BEAM), _WEIGHTS, _BEAM)),
        "greedy": _greedy,
    }
    if BOUNDARY in vocabulary.tokens and not vocabulary.bpe_model:
        field["flashlight, closed vocabulary"] = _flashlight(lm, vocabulary)
    seconds = {}
    for name, run in field.items():
        began = time.process_time()
        hypotheses = [vocabulary.decode(run(scores)) for scores in rows]
        seconds[name] = time.process_time() - began
        counts = count_errors(zip(map(vocabulary.rule, texts), hypotheses, strict=True))
        wer = counts["errors"] / counts["words"]
        print(f"{name}: WER {wer:.1%}, {seconds[name]:.2f} s, {seconds[name] / seconds['Earful']:.2f} ×")


def tune(rows: Sequence[Tensor], texts: Sequence[str], vocabulary: Vocabulary, lm: Path, frames: int) -> None:
    """The rows are repeated up to so many frames. Noise keeps the copies from having the same errors."""
    torch.manual_seed(0)
    utterances, references = [], []
    for scores, text in cycle(zip(rows, texts, strict=True)):
        noisy = (scores + _NOISE * torch.randn_like(scores)).log_softmax(-1)
        utterances.append(Utterance.of(noisy, vocabulary, _BEAM))
        references.append(text)
        frames -= len(scores)
        if frames <= 0:
            break
    search = LmSearch(LanguageModel(lm, vocabulary), vocabulary)
    tuner = Tuner(search, utterances, references, vocabulary.rule)
    began = time.process_time()
    best = tuner.choose(_WEIGHTS, Weights._fields)
    before, after = tuner.error_rate(_WEIGHTS), tuner.error_rate(best)
    seconds = time.process_time() - began
    passes = sum(map(len, tuner.errors.values())) / len(utterances)
    print(
        f"Tuning: {seconds:.0f} s, from WER {before:.1%} to {after:.1%} with {best}. "
        f"{len(tuner.errors)} sets of weights took as many searches as {passes:.1f} passes over the audio."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "cuts", "lm"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--minutes", type=float, default=60, help="of audio to tune on")
    flags = parser.parse_args()
    cuts = read_cuts([flags.cuts])
    transcriber = Transcriber(
        open_model(flags.model), flags.model, SearchConfig(head="ctc"), InferenceConfig()
    )
    rows = list(transcriber.log_probabilities(map(cuts.clip, range(len(cuts)))))
    torch.set_num_threads(1)
    print(cuts.describe())
    given = (rows, list(cuts.texts), transcriber.vocabulary, flags.lm)
    compare(*given)
    tune(*given, frames=round(60 * flags.minutes * transcriber.frame_rate))


if __name__ == "__main__":
    main()
