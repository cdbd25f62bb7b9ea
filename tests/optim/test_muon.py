import pytest
import torch
from kit import START, assert_near, make_batch, make_stepper
from torch import nn

from earful import UserError
from earful.optim.muon import MuonConfig, muon

SHAPES = {"0.qkv": (24, 8), "0.expand": (16, 8), "1.expand": (16, 8), "1.contract": (8, 16)}


def test_it_is_torchs_muon_on_the_encoders_matrices_and_adamw_on_the_rest():
    torch.manual_seed(0)
    names = {f"backbone.encoder.layers.{name}.weight": shape for name, shape in SHAPES.items()}
    names |= {"backbone.encoder.layers.0.offset_keys": (5, 8), "head.weight": (4, 8)}
    ours = {name: nn.Parameter(torch.randn(shape)) for name, shape in names.items()}
    before = {name: weight.detach().clone() for name, weight in ours.items()}
    parts = {name: 3 if "qkv" in name else 1 for name in names}
    theirs = {name: [nn.Parameter(w.clone()) for w in before[name].chunk(parts[name])] for name in names}
    flat = [weight for weights in theirs.values() for weight in weights]
    optimizers = [
        muon(MuonConfig(lr=0.01, weight_decay=0.5), [ours]),
        torch.optim.Muon(flat[:-2], 0.01, 0.5, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(flat[-2:], 0.01, (0.9, 0.98), 1e-6, 0.5),
    ]
    for _ in range(4):
        for name, weight in ours.items():
            weight.grad = torch.randn_like(weight)
            for part, gradient in zip(theirs[name], weight.grad.chunk(parts[name]), strict=True):
                part.grad = gradient.clone()
        for optimizer in optimizers:
            optimizer.step()
    for name, weight in ours.items():  # torch's iteration is in bf16.
        assert_near(weight - before[name], torch.cat(theirs[name]) - before[name], name, relative=0.02)


def test_a_dropped_layer_stays_finite():
    stepper = make_stepper(optimizer="muon", encoder_layerdrop=0.99)
    batch = make_batch(stepper.objective, samples=4000)
    stepper.update([batch], batch.targets.count, START, 1)
    assert stepper.never_had_gradient and all(w.isfinite().all() for w in stepper.parameters.values())


def test_it_is_refused_where_it_would_be_adamw():
    with pytest.raises(UserError, match="none is trained"):
        muon(MuonConfig(), [{"ctc.output.weight": nn.Parameter(torch.ones(2, 2))}])
