"""The search with a language model against its plain formula, and the tuning of its weights."""

from itertools import groupby, product

import numpy as np
import pytest
import torch

from earful.decoding.arpa import load_model
from earful.decoding.ctc_search import prefix_search
from earful.decoding.language_model import LanguageModel
from earful.decoding.lm_scorer import LmScorer, Weights
from earful.decoding.ngrams import Ngrams
from earful.decoding.transcriber import LmSearch, Utterance
from earful.decoding.tuning import Tuner
from earful.objectives.recognition.greedy_search import Emission, tokens_of
from earful.text.vocabulary import BLANK, Vocabulary

VOCABULARY = Vocabulary.of_characters(["A B"])
TEXT = ["A AB B", "AB A", "BA A AB", "B"]


@pytest.fixture
def arpa(tmp_path):
    (tmp_path / "lm.arpa").write_text("".join(Ngrams.estimate(map(str.split, TEXT), 3).arpa()))
    return tmp_path / "lm.arpa"


class KeptApart:
    """A scorer under which no two prefixes are recombined."""

    def __init__(self, scorer):
        self.scorer = scorer
        self.start = scorer.start, ()

    def steps(self, state, token):
        tokens = (*state[1], token)
        return [
            ((new, tokens), hash(tokens), factor) for new, _, factor in self.scorer.steps(state[0], token)
        ]

    def finish(self, state):
        return self.scorer.finish(state[0])


def test_a_wide_beam_finds_the_best_sum_of_alignments_and_words(arpa):
    model = LanguageModel(arpa, VOCABULARY)
    search = LmSearch(model, VOCABULARY)
    paths = np.array(list(product(range(4), repeat=5)))
    sequences = [tuple(token for token, _ in groupby(path) if token != BLANK) for path in paths.tolist()]

    def bonus(tokens, weights):
        context, total = model.start, 0
        for word in VOCABULARY.decode(tokens).split():
            context, score = model.score(context, word)
            total += weights.lm_weight * score + weights.word_score
            total += 0 if model.knows(word) else weights.unknown_score
        return total + weights.lm_weight * model.finish(context)

    losses = []
    for seed, weights in product(range(8), [Weights(1, 0, 0), Weights(2, 3, 2), Weights(0.5, 1, -2000)]):
        scores = torch.randn(5, 4, generator=torch.Generator().manual_seed(seed)).log_softmax(-1)
        sums = dict.fromkeys(sequences, 0.0)
        for tokens, probability in zip(
            sequences, np.exp(scores.numpy()[range(5), paths].sum(1)), strict=True
        ):
            sums[tokens] += probability
        totals = {tokens: np.log(sums[tokens]) + bonus(tokens, weights) for tokens in sums}
        best = max(totals, key=totals.get)
        utterance = Utterance.of(scores, VOCABULARY, 400)
        apart = KeptApart(LmScorer(model, VOCABULARY, weights, unspaced=False))
        assert tuple(tokens_of(prefix_search(utterance.frames, 400, apart))) == best
        losses.append(totals[best] - totals[tuple(tokens_of(search(utterance, weights, 400)))])
    # A prefix that is recombined loses the alignments that it would have gained later.
    assert np.median(losses) == 0 and np.mean(losses) < 0.05


def test_a_context_is_only_as_long_as_matters(arpa):
    model = LanguageModel(arpa, VOCABULARY)
    kenlm, words, _, _ = load_model(arpa)
    contexts = set()
    for sentence in product(["A", "B", "AB", "BA", "BB"], repeat=2):
        context, state = model.start, kenlm.start(False)
        for word in sentence:
            context, _ = model.score(context, word)
            if context[0] == model.start[0]:
                state = kenlm.start(False)
            state, _ = kenlm.score(state, words.index(word) if word in words else 0)
        contexts.add(context)
        assert model.finish(context) == pytest.approx(kenlm.finish(state)[1])
    assert len(contexts) < 15


def test_times_and_confidences_are_those_of_the_frames(arpa):
    probabilities = torch.full((6, 4), 0.01)
    probabilities[range(6), [0, 2, 2, 0, 3, 1]] = torch.tensor([0.97, 0.8, 0.9, 0.97, 0.7, 0.97])
    search = LmSearch(LanguageModel(arpa, VOCABULARY), VOCABULARY)
    found = search(Utterance.of(probabilities.log(), VOCABULARY, 8), Weights(1, 0, 0), 8)
    assert [each[:3] for each in found] == [(2, 1, 2), (3, 4, 1), (1, 5, 1)]
    assert np.exp([each.log_probability for each in found]) == pytest.approx([0.9, 0.7, 0.97])
    assert search(Utterance.of(torch.zeros(0, 4), VOCABULARY, 8), Weights(1, 0, 0), 8) == []


def test_tuning_drops_bad_weights_early_and_still_finds_a_small_gain():
    def search(number, weights, beam):
        wrong = {1.0: number % 20 == 0, 1.5: False}.get(weights.lm_weight, True)
        return [Emission(3 if wrong else 2, 0, 1, 0.0)]

    search.vocabulary = VOCABULARY
    tuner = Tuner(search, range(100), ["A"] * 100, VOCABULARY.rule)
    assert tuner.choose(Weights(1.0, 0, 0), ["lm_weight"]) == Weights(1.5, 0, 0)
    assert sorted(map(len, tuner.errors.values()))[-3] <= 16 and len(tuner.errors) == 8
    assert tuner.error_rate(Weights(1.0, 0, 0)) == 0.05
