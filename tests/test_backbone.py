import pytest
import torch

from earful.layers.dropout import dropout
from earful.models.conv_layout import parse_layout, standard_layout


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
