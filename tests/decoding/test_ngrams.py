"""Kneser-Ney smoothing, against its formulas."""

from collections import Counter
from functools import cache

import numpy as np
import pytest

from earful.decoding.ngrams import Ngrams


@pytest.mark.parametrize("order", [2, 3, 4])
def test_probabilities_are_those_of_the_plain_recursion(order):
    rng = np.random.default_rng(0)
    sentences = [[f"w{n}" for n in rng.zipf(1.5, rng.integers(1, 9)) % 300] for _ in range(600)]
    padded = [("<s>", *words, "</s>") for words in sentences]
    raw = Counter(
        text[i : i + n] for text in padded for n in range(1, order + 1) for i in range(len(text) - n + 1)
    )
    followed = Counter(gram[1:] for gram in raw)
    counts = {
        g: c if len(g) == order or g[0] == "<s>" else followed[g] for g, c in raw.items() if g != ("<s>",)
    }
    words = {"<unk>", "</s>", *(word for text in sentences for word in text)}

    @cache
    def discount(length, count):
        n = Counter(c for gram, c in counts.items() if len(gram) == length)
        k = min(count, 3)
        return k and k - (k + 1) * n[1] / (n[1] + 2 * n[2]) * n[k + 1] / n[k]

    @cache
    def probability(gram):
        if not gram:
            return 1 / len(words)
        seen, count = [counts.get((*gram[:-1], word), 0) for word in words], counts.get(gram, 0)
        spare = sum(discount(len(gram), c) for c in seen)
        return (count - discount(len(gram), count) + spare * probability(gram[1:])) / sum(seen)

    table = {
        tuple(name.split()): rest
        for level in Ngrams.estimate(sentences, order).entries()
        for name, *rest in level
    }
    assert table.keys() == {*raw, ("<unk>",)}
    for gram in list(counts)[::20]:
        assert 10 ** table[gram][0] == pytest.approx(probability(gram))

    def looked_up(gram):
        return table[gram][0] if gram in table else table.get(gram[:-1], (0, 0))[1] + looked_up(gram[1:])

    for context in [gram for gram in raw if len(gram) < order and gram[-1] != "</s>"][::50]:
        assert sum(10 ** looked_up((*context, word)) for word in words) == pytest.approx(1)
