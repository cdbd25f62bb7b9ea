"""Each regulariser acts as often as published, whether its decision is a bool or a tensor in a graph."""

import math
from collections import defaultdict

import numpy as np
import pytest
import torch
from kit import make_objective

from earful.layers.graph import one_graph
from earful.models.zipformer.regularisers import Balancer, SoftLimit, Whiten
from earful.models.zipformer.schedules import RegulariserConfig, Schedules
from earful.progress import ForwardContext, Progress
from earful.training.graphs import Graphs

# At times 0 and 8,000
USUAL_BALANCER, WHITEN, SOFT_LIMIT = (0.5, 0.125), (0.25, 0.25), (0.6, 0.6)
RARE_BALANCERS = {"balance_keys": 0.025, "balance_nonlin": 0.05, "balance_ff2": 0.05, "balance_ff3": 0.05}


def assert_frequency(outcomes, probability, name):
    deviation = math.sqrt(probability * (1 - probability) / np.size(outcomes))
    assert abs(np.mean(outcomes) - probability) <= 4 * deviation, name


def published_chances(part):
    for name, module in part.named_modules():
        if isinstance(module, Balancer):
            rare = RARE_BALANCERS.get(name.rpartition(".")[2])
            yield name, module.chance, (rare, rare) if rare else USUAL_BALANCER
        elif isinstance(module, Whiten):
            yield name, module.chance, WHITEN
        elif isinstance(getattr(module, "limit", None), SoftLimit):
            yield name, module.limit.chance, SOFT_LIMIT
        elif name == "self_attn_weights":
            yield "positions", module.omit_positions, (0.5, 0)
            yield "scores", module.penalise_scores, (0.1, 0.1)


@pytest.mark.parametrize("late", [0, 1])
def test_the_zipformer_and_its_front_end(late):
    objective = make_objective(encoder="zipformer", frontend="fbank")
    context = ForwardContext(Progress(audio_seconds=600 * 8000 * late))
    frontend, layer = objective.backbone.frontend, objective.backbone.encoder.stacks[0].layers[0]
    mixing, feed_forward = (0.2, 0.05 * 2 / 3), (0.1, 0.01 * 42 / 46)
    skips = [
        *zip(layer.skips, [mixing] * 3 + [feed_forward] * 2, strict=True),
        (layer.bypass.skip, (0.5, 0.035)),
    ]
    for part, count, rows in ((frontend, 8, [(frontend.convnext.skip, (0.2, 0.126))]), (layer, 30, skips)):
        x = torch.ones(3, 1)
        states = [part.schedules.draw(x, True, context) for _ in range(3000)]
        chances = list(published_chances(part))
        assert len(chances) == count
        for name, entry, published in chances:
            assert_frequency([state.acts(entry) for state in states], published[late], name)
        for skip, published in rows:
            assert_frequency(
                [1 - state.kept_rows(skip, x).numpy() for state in states], published[late], skip
            )
    assert np.mean([state.costly for state in states]) < (0.53, 0.28)[late]


class OneOfEach(torch.nn.Module):
    """Every regulariser has an input of its own, beyond its limits, whose gradient shows whether it acted."""

    def __init__(self):
        super().__init__()
        self.schedules = schedules = Schedules(RegulariserConfig(1), together=True)
        self.usual = Balancer(schedules, (0.3, 0.7), (0.5, {0: 1, 8000: 2}))
        self.rare = Balancer(schedules, (0.3, 0.7), (0.5, 1), probability=0.05)
        self.whiten, self.limit = Whiten(schedules, {0: 1, 8000: 1.1}), SoftLimit(schedules, 100, 200)
        self.skip, self.dropout = schedules.skip({0: 0.2, 8000: 0}), schedules.dropout(2, {0: 0.3, 8000: 0.1})

    @one_graph()
    def forward(self, x, state):
        usual, rare, whiten, limit, skip, dropout = x.unbind(2)
        outputs = (
            self.usual(usual, state),
            self.rare(rare, state),
            self.whiten(whiten, state),
            self.limit(limit, state),
        )
        return sum(outputs) + skip * state.kept_rows(self.skip, skip) + state.dropout(dropout, *self.dropout)


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_decisions_reach_the_gradients(compiled, monkeypatch):
    monkeypatch.setattr("earful.training.graphs.BACKEND", "aot_eager")
    torch.manual_seed(0)
    model, seen, context = OneOfEach(), defaultdict(list), ForwardContext(Progress(audio_seconds=4000))
    x = (9 + torch.randn(2, 5, 6, 2) * torch.tensor([1, 3])).requires_grad_()
    with Graphs(model if compiled else torch.nn.Identity()).in_use():
        for _ in range(1000):
            (grad,) = torch.autograd.grad(model(x, model.schedules.draw(x, True, context)).sum(), x)
            for number, part in enumerate(grad.unbind(2)):
                seen[number].append(bool((part != 1).any() if number < 4 else part[0, 0, 0] == 0))
    for number, published in enumerate([0.3125, 0.05, 0.25, 0.6, 0.1, 0.2]):
        assert_frequency(seen[number], published, number)
