import pytest
import torch

from earful.layers.dropout import dropout


def test_dropout_drops_the_stated_share_and_keeps_the_mean():
    torch.manual_seed(0)
    dropped = dropout(torch.ones(1001, 999), 0.1, training=True)
    assert (dropped == 0).float().mean().item() == pytest.approx(0.1, abs=0.002)
    assert dropped.mean().item() == pytest.approx(1, abs=0.002)
    assert not dropped.equal(dropout(torch.ones(1001, 999), 0.1, training=True))
