"""Features whose answer is known."""

from collections import defaultdict
from itertools import product
from statistics import mean

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from earful.errors import UserError
from earful.evaluation.abx import AbxTask
from earful.evaluation.measures import cluster, cluster_use, effective_rank, measure
from earful.evaluation.sample import Sample


@pytest.fixture(scope="module")
def sample(tunes):
    return Sample.of(tunes.cuts, tunes.alignments, 1200)


def planted(sample, code):
    """`code` gives each frame one of 20 classes, from its phone and its speaker."""
    torch.manual_seed(0)
    codes = (
        code(torch.from_numpy(phones), int(who[-1]))
        for phones, who in zip(sample.phones, sample.speakers, strict=True)
    )
    features = [F.one_hot(each, 20) + 0.05 * torch.randn(len(each), 20) for each in codes]
    return measure(sample, features, torch.device("cpu"))


@pytest.mark.slow
def test_features_that_are_the_phones(sample):
    metrics = planted(sample, lambda phones, speaker: phones)
    assert metrics["cer"] < 0.01 and metrics["phone_accuracy"] == 1 and metrics["pnmi"] > 0.99
    assert metrics["abx_within"] == metrics["abx_across"] == 0
    assert metrics["speaker_accuracy"] == pytest.approx(1 / 4, abs=0.1)


@pytest.mark.slow
def test_features_that_are_the_speaker(sample):
    metrics = planted(sample, lambda phones, speaker: torch.full_like(phones, speaker))
    assert metrics["speaker_accuracy"] == 1 and metrics["cer"] > 0.5 and metrics["pnmi"] < 0.02
    for name, chance in (("phone_accuracy", 0.2), ("abx_within", 0.5), ("abx_across", 0.5)):
        low, high = metrics[f"{name}_interval"]
        assert metrics[name] == pytest.approx(chance, abs=0.03) and low < metrics[name] < high < low + 0.1


@pytest.mark.slow
def test_a_code_of_each_speakers_own_does_not_pass_for_content(sample):
    metrics = planted(sample, lambda phones, speaker: phones + 5 * speaker)
    assert metrics["abx_within"] == 0 and metrics["abx_across"] > 0.4
    assert metrics["phone_accuracy"] < 0.4 and metrics["cer"] > 0.5


def test_rank_and_cluster_use():
    torch.manual_seed(0)
    basis = torch.linalg.qr(torch.randn(32, 7))[0].T
    assert effective_rank(torch.randn(5000, 7) @ basis) == pytest.approx(7, abs=0.02)
    assert effective_rank(torch.diag(torch.tensor([2.0, 1, 1]))) == pytest.approx(2**1.5)
    assert cluster_use(cluster(torch.rand(20_000, 2))) > 0.9
    assert cluster_use(cluster(torch.eye(10).repeat(500, 1))) == pytest.approx(0.1)


def warped(x, y):
    angles, best = (F.normalize(x) @ F.normalize(y).T).clamp(-1, 1).acos().numpy() / np.pi, {(-1, -1): (0, 0)}
    for i, j in np.ndindex(angles.shape):
        cost, steps = min(best[c] for c in ((i - 1, j - 1), (i, j - 1), (i - 1, j)) if c in best)
        best[i, j] = cost + angles[i, j], steps + 1
    return best[i, j][0] / best[i, j][1]


def test_abx_is_the_plain_formula():
    rng, rows = np.random.default_rng(0), []
    torch.manual_seed(0)
    for speaker, before, middle in product("pqr", "ST", "ABC"):
        for _ in range(rng.integers(1, 6)):
            features = torch.randn(rng.integers(3, 8), 4) + 0.5 * torch.eye(4)["ABC".index(middle)]
            rows.append((speaker, before, middle, features))
    segments = [
        [(0, 0.02, before), (0.02, 0.04, middle), (0.04, len(x) / 50, "Z")] for _, before, middle, x in rows
    ]
    task = AbxTask(segments, [row[0] for row in rows], np.array([len(row[3]) for row in rows]))
    found = task.errors(torch.cat([row[3] for row in rows]))

    distance = {(x, y): warped(rows[x][3], rows[y][3]) for x, y in product(range(len(rows)), repeat=2)}
    errors = defaultdict(lambda: defaultdict(lambda: defaultdict(lambda: defaultdict(list))))
    for (a, A), (b, B), (x, X) in product(enumerate(rows), repeat=3):
        if a != x and A[:2] == B[:2] and A[1:3] == X[1:3] and A[2] != B[2]:
            cell = errors["within" if X[0] == A[0] else "across"][A[2], B[2]][A[0]][A[1], X[0]]
            cell.append(float(distance[x, a] > distance[x, b]))

    def nested_mean(tree):
        return mean(map(nested_mean, tree.values()) if isinstance(tree, dict) else tree)

    for kind in ("within", "across"):
        assert 0.1 < found[kind].value == pytest.approx(nested_mean(errors[kind]), abs=1e-6)


def test_the_sample_is_bounded_and_no_speaker_is_on_both_sides(tunes, sample):
    for train, test in (sample.text_split, sample.phone_split):
        assert {sample.speakers[row] for row in train}.isdisjoint(sample.speakers[row] for row in test)
    small = Sample.of(tunes.cuts, tunes.alignments, 64)
    assert (small.summary["seconds"], small.summary["speakers"]) == (64, 4)
    assert small.text_split is None and "no CER: it needs about ten minutes" in small.notes[0]


def test_too_little_gives_a_message_and_no_measure(tunes):
    alone = Sample.of(
        tunes.cuts.take(np.array([who == "speaker0" for who in tunes.cuts.speakers])), tunes.alignments, 1200
    )
    metrics = planted(alone, lambda phones, speaker: phones)
    assert metrics.keys().isdisjoint({"speaker_accuracy", "phone_accuracy", "abx_across", "cer"})
    assert all(
        any(f"no {name}" in note for note in alone.notes)
        for name in ("speaker", "phone", "ABX across", "CER")
    )
    with pytest.raises(UserError, match=r"20 s.* 12 s"):
        Sample.of(tunes.cuts.take(np.arange(3)), {}, 1200)
