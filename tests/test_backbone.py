import pytest
import torch
from kit import assert_near, gradients, make_batch, make_objective, make_stepper

from earful import UserError
from earful.layers.dropout import dropout
from earful.models.conv_layout import parse_layout, standard_layout


@pytest.mark.parametrize(
    "variant", [{}, {"extractor_mode": "layer_norm", "layer_norm_first": True, "do_normalize": True}]
)
def test_output_is_independent_of_padding_and_batch_mates(variant):
    backbone = make_objective(**variant).backbone.eval()
    lengths = torch.tensor([9000, 400, 5321, 0])
    audio = torch.randn(4, 9000) + 0.3
    audio[2, 5321:] = torch.nan
    features, frames = backbone.extract_features(audio, lengths)
    assert frames.tolist() == [27, 1, 16, 0]
    for row in range(3):
        alone, _ = backbone.extract_features(audio[row : row + 1, : lengths[row]])
        assert_near(features[row, : frames[row]], alone[0])
        assert not features[row, frames[row] :].any()
    assert not features[3].any()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((torch.zeros(8000),), "shape"),
        ((torch.zeros(1, 8000, dtype=torch.int16),), "floating-point"),
        ((torch.zeros(1, 399),), "too few"),
        ((torch.zeros(1, 8000), [8001]), "lengths"),
        ((torch.zeros(1, 8000), torch.tensor([1.0])), "lengths"),
        ((torch.zeros(1, 8000), None, 0), "from 1 to 2"),
    ],
)
def test_extract_features_refuses_what_it_would_misread(arguments, message):
    with pytest.raises(UserError, match=message):
        make_objective().backbone.extract_features(*arguments)


def test_activation_checkpointing_changes_no_gradient():
    results = []
    for recompute in (False, True):
        random = {"dropout": 0.2, "attention_dropout": 0.2, "encoder_layerdrop": 0.3}
        stepper = make_stepper(checkpoint_activations=recompute, **random)
        stepper.accumulate([make_batch(stepper.objective, seed=seed) for seed in range(4)], 100)
        results.append(gradients(stepper.objective))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_dropout_drops_the_stated_share_and_keeps_the_mean():
    torch.manual_seed(0)
    dropped = dropout(torch.ones(1001, 999), 0.1, training=True)
    assert (dropped == 0).float().mean().item() == pytest.approx(0.1, abs=0.002)
    assert dropped.mean().item() == pytest.approx(1, abs=0.002)
    assert not dropped.equal(dropout(torch.ones(1001, 999), 0.1, training=True))


def test_conv_layout_is_parsed_and_never_evaluated():
    assert parse_layout("[(512,10,5)] + [(512,3,2)] * 4 + [(512,2,2)] * 2") == standard_layout(512)
    for text in ("print(1)", "[(512,10)]", "[(1,1,1)] * 999999999", "[(512,10,5.0)]", ""):
        with pytest.raises(ValueError, match="triples"):
            parse_layout(text)
