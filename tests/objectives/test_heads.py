"""The CTC and transducer heads, against exhaustive enumeration."""

from functools import partial
from itertools import product

import pytest
import torch
from kit import assert_near
from torchaudio.functional import rnnt_loss

from earful.decoding.ctc_search import ctc_beam_search
from earful.decoding.transducer_search import transducer_beam_search
from earful.objectives.recognition.ctc import CtcHead, frames_needed
from earful.objectives.recognition.greedy_search import tokens_of
from earful.objectives.recognition.transducer import TransducerHead


def likeliest(head, hidden, longest):
    """The sequence over two tokens with the lowest loss."""
    sequences = [list(tokens) for length in range(longest + 1) for tokens in product((1, 2), repeat=length)]
    return min(
        sequences, key=lambda s: head.loss(hidden[None], torch.tensor([[*s, 1]]), [len(hidden)], [len(s)])
    )


@pytest.mark.parametrize("seed", range(8))
@torch.no_grad()
def test_a_wide_beam_finds_the_likeliest_sequence(seed):
    torch.manual_seed(seed)
    hidden = 3 * torch.randn(5, 6)
    ctc, transducer = CtcHead(6, 3), TransducerHead(6, 3, joiner_dim=8, context_size=2)
    transducer.output.weight *= 2
    transducer.output.bias[0] = 1
    transducer.embedding.weight *= 10
    assert tokens_of(*ctc_beam_search(ctc, [hidden], 200)) == likeliest(ctc, hidden, 5)
    assert tokens_of(*transducer_beam_search(transducer, [hidden[:3]], 200)) == likeliest(
        transducer, hidden[:3], 6
    )


@torch.no_grad()
def test_greedy_transducer_search_is_the_plain_loop():
    torch.manual_seed(1)
    head, hidden = TransducerHead(6, 4, 8, 2), torch.randn(60, 6)
    head.output.bias[0] = 0
    tokens = [0, 0]
    for frame in head.from_encoder(hidden):
        for _ in range(10):
            if not (token := head._join(frame, head._decode(torch.tensor(tokens[-2:]))).argmax().item()):
                break
            tokens.append(token)
    assert len(tokens) > 5 and tokens_of(*head.greedy_search([hidden])) == tokens[2:]


@pytest.mark.parametrize("head", [CtcHead, partial(TransducerHead, joiner_dim=8, context_size=2)])
@torch.no_grad()
def test_utterances_are_searched_together_with_the_results_of_each_alone(head):
    torch.manual_seed(1)
    head, rows = head(6, 4), [torch.randn(frames, 6) for frames in (40, 0, 25, 3, 38)]
    head.output.bias[0] = 0.3
    passes = []
    head.output.register_forward_hook(lambda *_: passes.append(1))
    beam_search = ctc_beam_search if isinstance(head, CtcHead) else transducer_beam_search
    for search in (head.greedy_search, partial(beam_search, head, beam=3)):
        passes.clear()
        together, shared = search(rows), len(passes)
        alone = [search([row])[0] for row in rows]
        together, alone = ([[each[:3] for each in found] for found in both] for both in (together, alone))
        assert together == alone and together[0] != together[4]
        assert shared < (len(passes) - shared) / 2


@pytest.mark.parametrize(("budget", "groups"), [(0, [1, 1, 1]), (2 * 30 * 13 * 20, [2, 1]), (2**28, [3])])
def test_the_transducer_loss_is_the_batched_one_without_keeping_any_joint(monkeypatch, budget, groups):
    monkeypatch.setattr("earful.objectives.recognition.transducer._joint_budget", lambda device: budget)
    torch.manual_seed(0)
    head, hidden = TransducerHead(6, 20, 8, 2), torch.randn(3, 30, 6, requires_grad=True)
    tokens, frames, counts = torch.randint(1, 20, (3, 12)), [30, 17, 5], [12, 3, 4]
    saved, joints = [], []
    head.output.register_forward_hook(lambda _, inputs, logits: joints.append(len(logits)))
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.numel()) or x, lambda x: x):
        loss = head.loss(hidden, tokens, frames, counts)
    assert max(saved) < 30 * 13 * 8 and joints == groups
    contexts = torch.nn.functional.pad(tokens, (2, 0)).unfold(1, 2, 1)
    joint = head._join(head.from_encoder(hidden)[:, :, None], head._decode(contexts)[:, None])
    expected = rnnt_loss(
        joint, tokens.int(), torch.tensor(frames).int(), torch.tensor(counts).int(), 0, reduction="sum"
    )
    assert_near(loss, expected)
    assert_near(*(torch.autograd.grad(value, hidden)[0] for value in (loss, expected)))


def test_repeated_tokens_need_a_blank_between_them():
    assert frames_needed([1, 2, 2, 2, 3]) == 7


def test_the_ctc_loss_and_its_gradient_are_torchs():
    torch.manual_seed(0)
    head, hidden = CtcHead(6, 5), torch.randn(3, 30, 6, requires_grad=True)
    tokens, frames, counts = torch.randint(1, 5, (3, 12)), [30, 17, 5], [12, 0, 2]
    loss = head.loss(hidden, tokens, frames, counts)
    expected = torch.nn.functional.ctc_loss(head(hidden).transpose(0, 1), tokens, frames, counts, 0, "sum")
    assert_near(loss, expected)
    assert_near(*(torch.autograd.grad(0.3 * value, hidden)[0] for value in (loss, expected)))
