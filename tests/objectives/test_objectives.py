import numpy as np
import pytest
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from kit import FIRST_PASS, OBJECTIVES, START, assert_near, make_batch, make_objective

from earful.batch import Needs, TargetDrawer
from earful.data.splits import SHORTEST_CLIP
from earful.objectives.masking import span_mask
from earful.progress import Progress


@settings(derandomize=True, database=None, deadline=None)
@given(st.integers(1, 5), st.integers(2, 400), st.floats(0.01, 1), st.integers(1, 30), st.integers(0, 99))
def test_any_mask_is_seeded_and_has_two_frames_to_contrast(rows, size, prob, span, seed):
    first, second = (span_mask(rows, size, prob, span, 2, np.random.default_rng(seed)) for _ in range(2))
    (count,) = set(first.sum(1))
    assert (first == second).all() and 2 <= count <= max(2 * span, prob * size + span)


def test_masks_are_seeded_equal_in_count_and_cover_about_half():
    first, again, other = (span_mask(4, 800, 0.65, 10, 2, np.random.default_rng(seed)) for seed in (0, 0, 1))
    assert (first == again).all() and (first != other).any()
    assert len(set(first.sum(1))) == 1
    assert 0.42 < first.mean() < 0.52


@pytest.mark.parametrize("name", OBJECTIVES)
@pytest.mark.parametrize("span", [1, 10])
def test_clips_as_short_as_one_span_train(name, span):
    objective = make_objective(objective=name, mask_length=span)
    for samples in range(SHORTEST_CLIP, 4400, 320):
        batch = make_batch(objective, samples=samples, seed=samples)
        assert batch.targets.count >= 4
        assert objective(batch, FIRST_PASS).total.isfinite()


def test_negatives_are_other_masked_frames_of_the_row():
    drawn = make_batch(make_objective(objective="wav2vec2", num_negatives=500)).targets.tensors
    masked = drawn["masked"].size(1)
    for frame in range(masked):
        assert set(drawn["negatives"][0, frame].tolist()) == set(range(masked)) - {frame}


def test_gumbel_temperature_follows_the_updates():
    objective = make_objective(objective="wav2vec2")
    for updates, expected in ((0, 2), (100_000, 2 * 0.999995**100_000), (400_000, 0.5)):
        assert objective.temperature(Progress(updates)) == pytest.approx(expected)


def test_a_collapsed_codebook_does_not_count_as_accurate():
    objective = make_objective(objective="wav2vec2")
    objective.quantiser.scorer.bias.data[::8] = 1000
    loss = objective(make_batch(objective), FIRST_PASS)
    means = {name: (x / n).detach().numpy() for name, (x, n) in loss.statistics.items()}
    logged = objective.metrics(means, START)
    assert logged["loss_contrastive"] == logged["accuracy"] == 0
    assert logged["code_perplexity"] == pytest.approx(2)
    assert "collapsed" in objective.collapse(logged)


def test_linear_head_with_both_weights_is_the_plain_formula():
    objective = make_objective(hubert_head="linear", pred_masked_weight=0.7, pred_nomask_weight=0.2)
    batch = make_batch(objective)
    mask, labels = batch.targets.tensors["time_mask"], batch.targets.tensors["labels"]
    embedded = objective.backbone.embed(batch.waveforms, FIRST_PASS)
    logits = objective.head(objective.backbone.encode(embedded, FIRST_PASS, mask)) / 0.1
    losses = F.cross_entropy(logits.transpose(1, 2), labels, reduction="none")
    expected = (
        0.7 * losses[mask].sum() + 0.2 * losses[~mask].sum() + 10 * mask.sum() * embedded.raw.square().mean()
    )
    assert_near(objective(batch, FIRST_PASS).total, expected)


@pytest.mark.parametrize("needs", [Needs(), Needs(labels=True), Needs(audio=True)])
def test_an_objective_is_given_what_it_says_it_needs(needs):
    examples = TargetDrawer(needs, lambda examples, rng: examples)(np.ones((2, 640)), [[1, 2], [3, 4]], None)
    assert (examples.rows, examples.samples, examples.transcripts) == (2, 640, ())
    assert (len(examples.labels), len(examples.audio)) == (2 * needs.labels, 2 * needs.audio)
