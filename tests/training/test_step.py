"""One update: normalisation, precision, clipping, multipliers, schedules."""

import pytest
import torch
from kit import FIRST_PASS, OBJECTIVES, START, assert_near, gradients, make_batch, make_stepper

from earful import UserError
from earful.training.step import LossScale


def weights(stepper):
    return {name: p.detach().clone() for name, p in stepper.parameters.items()}


def update(stepper, **batch_options):
    batch = make_batch(stepper.objective, **batch_options)
    return stepper.update([batch], batch.targets.count, START, 1)


def test_accumulation_divides_the_summed_loss_by_the_true_count():
    stepper = make_stepper()
    objective = stepper.objective
    batches = [make_batch(objective, rows=1, samples=8000), make_batch(objective, rows=3, samples=30_000)]
    count = sum(batch.targets.count for batch in batches)
    (sum(objective(batch, FIRST_PASS).total for batch in batches) / count).backward()
    expected = gradients(objective)
    stepper.accumulate(batches, count, START)
    torch.testing.assert_close(gradients(objective), expected)


@pytest.mark.parametrize("name", OBJECTIVES)
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_gives_about_the_fp32_update(name, precision):
    exact, half = (make_stepper(objective=name, precision=p, clip_norm=1e9) for p in ("fp32", precision))
    if half.loss_scale:
        half.loss_scale.value = 64
    expected, outcome = update(exact, samples=8000), update(half, samples=8000)
    loss = outcome.statistics[0]["loss"][0]
    assert loss.dtype == torch.float32
    assert_near(loss, expected.statistics[0]["loss"][0], relative=0.03)
    assert outcome.gradient_norm == pytest.approx(expected.gradient_norm, rel=0.15)
    assert torch.nn.utils.get_total_norm(gradients(half.objective).values()) == pytest.approx(
        outcome.gradient_norm
    )


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_non_finite_update_changes_nothing(precision):
    stepper = make_stepper(precision=precision)
    before = weights(stepper)
    assert not update(stepper, samples=4000, gain=float("inf")).applied
    torch.testing.assert_close(weights(stepper), before, rtol=0, atol=0)
    assert not stepper.optimizer.state


def test_a_small_loss_scale_recovers_quickly():
    scale = LossScale()
    for _ in range(30):
        scale.record(finite=False)
    assert scale.value == 1 and scale.exhausted
    for _ in range(400):
        scale.record(finite=True)
    assert scale.value == 128


def test_grad_mult_acts_once_and_before_clipping():
    plain = make_stepper(encoder_layerdrop=0.99)
    scaled = make_stepper(encoder_layerdrop=0.99, clip_norm=0.01, grad_mult=["backbone=3", "*.conv.=0.5"])
    update(plain), update(scaled)
    factor = {name: 0.5 if ".conv." in name else 3 if "backbone" in name else 1 for name in plain.parameters}
    expected = {name: grad * factor[name] for name, grad in gradients(plain.objective).items()}
    norm = torch.nn.utils.get_total_norm(expected.values())
    torch.testing.assert_close(gradients(scaled.objective), {n: g * 0.01 / norm for n, g in expected.items()})


def test_lr_mult_scales_the_step():
    plain, scaled = make_stepper(lr=0.1), make_stepper(lr=0.1, lr_mult=["frontend=0", "head=0.5"])
    before = weights(plain)
    update(plain), update(scaled)
    for name, start in before.items():
        factor = 0 if "frontend" in name else 0.5 if "head" in name else 1
        assert_near(scaled.parameters[name] - start, factor * (plain.parameters[name] - start), name)


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        (["decoder=2"], "matches no"),
        (["head"], "PATTERN=FACTOR"),
        (["head=-1"], "at least 0"),
        (["head=2", "*=1"], "no effect"),
    ],
)
def test_bad_multipliers_are_refused(rules, message):
    with pytest.raises(UserError, match=message):
        make_stepper(grad_mult=rules)
