"""The Zipformer and its regularisers, against icefall's outputs and against autograd."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from kit import (
    FIRST_PASS,
    START,
    assert_near,
    gradients,
    make_batch,
    make_objective,
    make_stepper,
    masked_batch,
)
from safetensors.torch import load_file

from earful.config.model import ModelSettings
from earful.interop.sources import open_model
from earful.models.zipformer.regularisers import balanced_gradient, limited_gradient, whitened_gradient
from earful.models.zipformer.scaling import swoosh_l, swoosh_r
from earful.models.zipformer.schedules import RegulariserConfig, Schedules
from earful.progress import Progress


def test_icefall_zipformer(shared):
    checkpoint = open_model(shared / "reference/icefall-zipformer.pt")
    objective = ModelSettings.of(checkpoint).build().eval()
    objective.load_state_dict(checkpoint["model"])
    case = load_file(shared / "reference/icefall-zipformer.safetensors")
    assert_near(objective.backbone.extract_features(case["waveform"])[0], case["hidden"])
    assert_near(
        objective(masked_batch(case["waveform"], case["mask"], labels=case["targets"]), FIRST_PASS).total,
        case["loss"],
    )


def test_icefall_regularisers(shared):
    case = load_file(shared / "reference/regularisers.safetensors")
    x, grad = case["input"], case["grad_output"]
    for name, altered in (
        ("balancer", balanced_gradient(x, grad, (0.3, 0.7), (0.5, 5))),
        ("whiten", whitened_gradient(x, grad, groups=2, limit=1.5, strength=0.01)),
    ):
        # The correction is a few percent of the gradient, so compare it alone.
        assert_near(altered - grad, case[f"{name}_grad_input"] - grad, name, absolute=0)


@pytest.fixture
def uneven():
    """Channels that are skewed, small, large, correlated, or none of these."""
    torch.manual_seed(0)
    x = torch.randn(3, 50, 8) * torch.tensor([1, 1, 0.01, 30, 0.01, 30, 1, 1])
    x += torch.tensor([3, -3, 0, 0, 0.05, -90, 0, 0])
    x[..., 7] += x[..., 6]
    return x.requires_grad_(), torch.randn(3, 50, 8)


def test_balancer_is_the_gradient_of_its_penalty(uneven):
    x, grad = uneven
    ratio, rms = x.mean((0, 1)) / x.std((0, 1), correction=0), x.square().mean((0, 1)).sqrt()
    bound, to_rms = 0.8139535143 * math.atanh(0.4), math.sqrt(math.pi / 2)
    penalty = (ratio - ratio.clamp(-bound, bound)).abs() + (
        rms.clamp(0.5 * to_rms, 5 * to_rms) / rms
    ).log().abs()
    (push,) = torch.autograd.grad(penalty.sum(), x)
    expected = 0.04 * grad.abs() * push / push.square().mean((0, 1)).sqrt().clamp(min=1e-20)
    assert_near(balanced_gradient(x, grad, (0.3, 0.7), (0.5, 5)) - grad, expected)


def test_whiten_is_the_gradient_of_its_metric(uneven):
    x, grad = uneven
    covariances = [part.T.cov() for part in x.flatten(0, 1).chunk(2, dim=1)]
    metric = 8 * sum(c.square().sum() for c in covariances) / sum(c.trace() for c in covariances) ** 2
    (push,) = torch.autograd.grad(metric, x)
    altered = whitened_gradient(x, grad, 2, metric.item() - 0.01, 0.01)
    assert_near(altered - grad, 0.01 * grad.norm() * push / push.norm())
    assert whitened_gradient(x, grad, 2, metric.item() + 0.01, 0.01).equal(grad)


@pytest.mark.parametrize("value", [0.0, 3.0, 1e-30, 6e4])
@pytest.mark.parametrize("frames", [1, 7])
def test_constant_input_gives_finite_gradients(value, frames):
    x, grad = torch.full((1, frames, 4), value), torch.ones(1, frames, 4)
    assert_near(balanced_gradient(x, grad, (0.3, 0.7), (0.5, 5)), grad, relative=0.06)
    assert_near(whitened_gradient(x, grad, 2, 1.5, 0.01), grad, relative=0.011)


@pytest.mark.parametrize(("swoosh", "shift", "offset"), [(swoosh_l, 4, 0.035), (swoosh_r, 1, 0.313261687)])
def test_swoosh(swoosh, shift, offset):
    x = torch.linspace(-100, 100, 400, dtype=torch.float64, requires_grad=True)
    assert_near(swoosh(x), F.softplus(x - shift) - 0.08 * x - offset)
    assert torch.autograd.gradcheck(swoosh, x)


def test_soft_limits_reverse_only_outward_gradients():
    value, grad = torch.tensor([-2.0, -2, 0, 2, 2]), torch.tensor([1.0, -1, 1, 1, -1])
    assert limited_gradient(value, grad, -1, 1).tolist() == [-1, -1, 1, 1, 1]


def test_schedules_run_on_audio_seconds():
    value = partial(
        Schedules(RegulariserConfig(ref_duration=600)).current, progress=Progress(audio_seconds=600 * 5000)
    )
    assert value({0: 0.3, 20_000: 0.1}) == pytest.approx(0.25)
    assert (value({0: 0.5, 4000: 0}), value(0.7)) == (0, 0.7)
    assert value({6000: 0.5, 7000: 0}) == 0.5


def test_the_score_penalty_follows_the_weight_of_the_loss(monkeypatch):
    def gradient(count, penalty):
        monkeypatch.setattr("earful.models.zipformer.attention._SCORE_PENALTY", penalty)
        stepper = make_stepper(encoder="zipformer")
        projection = stepper.objective.backbone.encoder.stacks[0].layers[0].self_attn_weights.in_proj
        projection.weight.data *= 30
        stepper.accumulate([make_batch(stepper.objective, seed=seed) for seed in range(20)], count, START)
        return projection.weight.grad * count

    assert (gradient(1, 1e-2) - gradient(1, 0)).norm() > 0.01 * gradient(1, 0).norm()
    assert_near(gradient(4096, 1e-2), gradient(1, 1e-2))


def test_evaluation_mode_has_plain_gradients():
    objective = make_objective(encoder="zipformer", frontend="fbank").eval()
    results = []
    for seed in (0, 1):
        torch.manual_seed(seed)
        objective.zero_grad()
        objective(make_batch(objective), FIRST_PASS).total.backward()
        results.append(gradients(objective))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_layers_are_stacks():
    backbone = make_objective(encoder="zipformer").backbone.eval()
    shapes = [
        backbone.extract_features(torch.randn(1, 8000), layer=layer)[0].shape for layer in (1, 2, 3, None)
    ]
    assert shapes == [(1, 24, width) for width in (16, 24, 20, 24)]


def test_a_flag_sets_the_feed_forward_dropout():
    def loss(**changes):
        objective = make_objective(encoder="zipformer", **changes).train()
        torch.manual_seed(0)
        return objective(make_batch(objective), FIRST_PASS).total.item()

    assert loss() == loss(feedforward_dropout=0.3) != loss(feedforward_dropout=0.0)
