"""The waveform convolutions: ScaleGrad, freezing, and the penalty on large outputs."""

import pytest
import torch
import torch.nn.functional as F
from kit import START, assert_near, gradients, make_batch, make_objective, make_stepper

from earful.models.conv_frontend import parse_layout, standard_layout

MODES = ["default", "layer_norm"]
FIRST = "backbone.frontend.blocks.0.conv."


def gradients_with(**changes):
    stepper = make_stepper(**changes)
    batch = make_batch(stepper.objective)
    stepper.accumulate([batch], batch.targets.count, START)
    return gradients(stepper.objective)


@pytest.mark.parametrize("mode", MODES)
def test_scale_grad_scales_the_first_convolution_and_nothing_else(mode):
    plain = gradients_with(extractor_mode=mode, conv_bias=True, conv_grad_scale=1)
    scaled = gradients_with(extractor_mode=mode, conv_bias=True)
    assert plain.keys() == scaled.keys()
    assert plain[FIRST + "weight"].norm() > 0
    for name in plain:
        assert_near(scaled[name], plain[name] * (0.5 if name.startswith(FIRST) else 1), name, 1e-6, 0)


@pytest.mark.parametrize("mode", MODES)
def test_first_gradient_is_finite_in_fp16_where_a_plain_convolution_overflows(mode):
    block = make_objective(extractor_mode=mode).backbone.frontend.blocks[0]
    audio = torch.randn(2, 4000)

    def plain():
        x = F.conv1d(audio[:, None], block.conv.weight, stride=5).float()
        x = block.norm(x).transpose(1, 2) if mode == "default" else block.norm(x.transpose(1, 2))
        return F.gelu(x)

    def gradient(forward, scale, half):
        with torch.autocast("cpu", torch.float16, enabled=half):
            output = forward()
        return torch.autograd.grad(output.float(), block.conv.weight, upstream * scale)[0]

    upstream = torch.randn(2, 799, 16)
    exact = gradient(plain, 1, half=False)
    scale = 1.2 * torch.finfo(torch.float16).max / exact.abs().max()
    assert not gradient(plain, scale, half=True).isfinite().all()
    shipped = gradient(lambda: block(audio[..., None], None, 1.0), scale, half=True)
    assert_near(shipped / scale, 0.5 * exact, relative=1e-2)


def test_feature_grad_mult_scales_the_front_end_alone():
    full, tenth = (gradients_with(feature_grad_mult=factor) for factor in (1, 0.1))
    for name in full:
        assert_near(tenth[name], full[name] * (0.1 if ".frontend." in name else 1), name)


def test_feature_grad_mult_of_zero_freezes_and_says_so(train):
    assert not [name for name in gradients_with(feature_grad_mult=0) if ".frontend." in name]
    assert "front end is frozen" in train(feature_grad_mult=0, dry_run=True).out


@pytest.mark.parametrize("mode", MODES)
def test_the_limit_changes_nothing_while_outputs_are_under_it(mode):
    limited, free = (gradients_with(extractor_mode=mode, conv_abs_limit=limit) for limit in (1000, 0))
    torch.testing.assert_close(limited, free, rtol=0, atol=0)


def test_the_limit_pulls_large_outputs_back():
    def peak_after_training(limit):
        # A LayerNorm follows each convolution, so nothing else in the loss minds the outputs' size.
        stepper = make_stepper(extractor_mode="layer_norm", conv_abs_limit=limit, lr=0.02, weight_decay=0)
        conv = stepper.objective.backbone.frontend.blocks[0].conv
        batch = make_batch(stepper.objective, samples=4000, gain=2000)
        for _ in range(100):
            stepper.update([batch], batch.targets.count, START, 1)
        return conv(batch.waveforms[:, None]).abs().max()

    assert peak_after_training(1000) < 1500
    assert peak_after_training(0) > 10_000


def test_conv_layout_is_parsed_and_never_evaluated():
    assert parse_layout("[(512,10,5)] + [(512,3,2)] * 4 + [(512,2,2)] * 2") == standard_layout(512)
    for text in ("print(1)", "[(512,10)]", "[(1,1,1)] * 999999999", "[(512,10,5.0)]", ""):
        with pytest.raises(ValueError, match="triples"):
            parse_layout(text)
