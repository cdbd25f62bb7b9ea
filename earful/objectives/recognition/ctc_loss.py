"""torch's CTC kernels, without their waits for the GPU.

`F.ctc_loss` waits seven times in a pass: once to check the tokens, and in each direction for three copies of
the lengths to the device. Our tokens come from the vocabulary, and those copies need no wait.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from earful.text.vocabulary import BLANK


def ctc_loss(scores: Tensor, tokens: Tensor, frames: list[int], token_counts: list[int]) -> Tensor:
    """The sum over utterances. `scores` is (frames, batch, vocabulary), and comes from a log-softmax."""
    return _CtcLoss.apply(scores, tokens, frames, token_counts).sum()


class _CtcLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, scores: Tensor, tokens: Tensor, frames: list[int], counts: list[int]) -> Tensor:
        losses, log_alpha = _run(torch.ops.aten._ctc_loss.default, scores, tokens, frames, counts, BLANK)
        ctx.save_for_backward(scores, tokens, losses, log_alpha)
        ctx.lengths = frames, counts
        return losses

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        scores, tokens, losses, log_alpha = ctx.saved_tensors
        arguments = grad, scores, tokens, *ctx.lengths, losses, log_alpha, BLANK
        return _run(torch.ops.aten._ctc_loss_backward.default, *arguments), None, None, None


def _run(operator: Any, *arguments: Any) -> Any:
    """It enters the device's kernel directly, so that the mode sees the copies that the kernel makes."""
    device = torch.DispatchKey.CUDA if arguments[0].is_cuda else torch.DispatchKey.CPU
    with _NonBlockingCopies():
        return operator.redispatch(torch.DispatchKeySet(device), *arguments)


class _NonBlockingCopies(TorchDispatchMode):
    """CUDA reads pageable memory before such a copy returns, so the source may be freed at once."""

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        uploads = operator is torch.ops.aten._to_copy.default and args[0].is_cpu
        return operator(*args, **(kwargs or {}) | ({"non_blocking": True} if uploads else {}))
