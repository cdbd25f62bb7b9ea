"""Linear probes. They draw from no shared generator, so they leave a training run alone."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from earful.evaluation.wer import bootstrap_interval
from earful.objectives.recognition.ctc import CtcHead
from earful.objectives.recognition.greedy_search import tokens_of
from earful.text.edits import count_errors
from earful.text.vocabulary import BLANK, Vocabulary

_MOST_ROWS = 30_000
_PENALTY, _ITERATIONS = 10.0, 30  # Of the logistic regression.
_UPDATES, _BATCH_FRAMES = 100, 1500  # Of the CTC probe.
_LR, _MOMENTUM, _WEIGHT_DECAY = 3.0, 0.8, 1e-3
_BLANK_PENALTIES = (0, 0.5, 1, 1.5, 2, 3)
_TUNING_ROWS = 16  # Of the training set, on which one of those is chosen.
_SHRINKAGE = 1.0  # Added to each variance before whitening.


class Rate(NamedTuple):
    value: float
    interval: tuple[float, float] | None

    @classmethod
    def of(cls, counts: Sequence[float], totals: Sequence[float]) -> "Rate":
        """From each utterance's."""
        return cls(float(sum(counts) / sum(totals)), bootstrap_interval(counts, totals))


def whitener(rows: Tensor) -> Callable[[Tensor], Tensor]:
    """A linear probe can undo it, but converges in far fewer steps. The faintest directions stay faint."""
    rows = rows[:: len(rows) // _MOST_ROWS + 1]
    mean = rows.mean(0)
    scale = 1 / rows.std(0).clamp(min=1e-6 * float(rows.abs().max()) + 1e-30)
    standard = (rows - mean) * scale
    variances, directions = torch.linalg.eigh((standard.T @ standard / len(rows)).cpu().double())
    matrix = scale[:, None] * (directions * (variances + _SHRINKAGE).rsqrt()).to(rows)
    return lambda x: (x - mean) @ matrix


def accuracy(train: Sequence[tuple[Tensor, Tensor]], test: Sequence[tuple[Tensor, Tensor]]) -> Rate:
    """Of a logistic regression. Each utterance is its (rows, width) and their classes."""
    rows, classes = (torch.cat(part) for part in zip(*train, strict=True))
    step = len(rows) // _MOST_ROWS + 1
    whiten = whitener(rows)
    rows = whiten(rows[::step])
    classes = classes[::step]
    weight = rows.new_zeros(int(classes.max()) + 1, rows.size(1), requires_grad=True)
    bias = rows.new_zeros(len(weight), requires_grad=True)
    optimizer = torch.optim.LBFGS([weight, bias], max_iter=_ITERATIONS, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        scores = F.linear(rows, weight, bias).log_softmax(1).gather(1, classes[:, None])
        total = (_PENALTY / 2 * weight.square().sum() - scores.sum()) / len(rows)
        total.backward()
        return total.detach()

    optimizer.step(loss)
    with torch.no_grad():
        right = [int((F.linear(whiten(x), weight, bias).argmax(1) == truth).sum()) for x, truth in test]
    return Rate.of(right, [len(truth) for _, truth in test])


def character_error_rate(train: Sequence[tuple[Tensor, str]], test: Sequence[tuple[Tensor, str]]) -> Rate:
    """Of a CTC head. Each utterance is its (frames, width) and a text that fits those."""
    vocabulary = Vocabulary.of_characters([text for _, text in train])
    whiten = whitener(torch.cat([frames for frames, _ in train]))
    rows = [(whiten(frames), vocabulary.encode_known(text)) for frames, text in train]
    head = _fit_ctc(rows, len(vocabulary.tokens))
    bias = head.output.bias.detach()
    learnt = float(bias[BLANK])

    def errors(utterances: Sequence[tuple[Tensor, str]], blank_penalty: float) -> tuple[list[int], list[int]]:
        bias[BLANK] = learnt - blank_penalty
        with torch.no_grad():
            hypotheses = head.greedy_search([whiten(frames) for frames, _ in utterances])
        counts = [
            count_errors([(text, vocabulary.decode(tokens_of(found)))])
            for (_, text), found in zip(utterances, hypotheses, strict=True)
        ]
        return [each["character_errors"] for each in counts], [each["characters"] for each in counts]

    # If a sound's frames all look alike, CTC spreads its letter thinly over them, and the blank wins each.
    tuning = train[:: len(train) // _TUNING_ROWS + 1]
    penalty = min(_BLANK_PENALTIES, key=lambda penalty: sum(errors(tuning, penalty)[0]))
    return Rate.of(*errors(test, penalty))


def _fit_ctc(rows: list[tuple[Tensor, list[int]]], size: int) -> CtcHead:
    first, _ = rows[0]
    rows = sorted(rows, key=lambda row: len(row[0]))
    with torch.device("meta"):
        head = CtcHead(first.size(1), size)
    weight, bias = head.to_empty(device=first.device).parameters()
    # It starts from each token's share of the frames.
    shares = torch.tensor([token for _, tokens in rows for token in tokens]).bincount(minlength=size) + 1.0
    shares[BLANK] += max(0, sum(len(frames) - len(tokens) for frames, tokens in rows))
    weight.detach().zero_()
    bias.detach().copy_((shares / shares.sum()).log())
    # Batches hold similar lengths, and about as much audio whatever the corpus.
    ends = np.cumsum([len(frames) for frames, _ in rows]) // _BATCH_FRAMES
    batches = [[rows[row] for row in np.flatnonzero(ends == number)] for number in np.unique(ends)]
    rng = np.random.default_rng(0)
    order = np.concatenate([rng.permutation(len(batches)) for _ in range(_UPDATES // len(batches) + 1)])
    groups: list[dict[str, Any]] = [{"params": [weight], "weight_decay": _WEIGHT_DECAY}, {"params": [bias]}]
    optimizer = torch.optim.SGD(groups, _LR, _MOMENTUM)
    for update, number in enumerate(order[:_UPDATES]):
        frames, tokens = zip(*batches[number], strict=True)
        targets = pad_sequence([torch.tensor(each) for each in tokens], batch_first=True).to(first.device)
        lengths = list(map(len, frames))
        loss = head.loss(
            pad_sequence(list(frames), batch_first=True), targets, lengths, list(map(len, tokens))
        )
        for group in optimizer.param_groups:
            group["lr"] = _LR * (1 - update / _UPDATES)
        optimizer.zero_grad()
        (loss / sum(lengths)).backward()
        optimizer.step()
    return head
