"""One Zipformer layer."""

import torch
from torch import Tensor, nn

from earful.layers.bias_norm import BiasNorm
from earful.layers.blocks import block
from earful.layers.convolution import convolve_time
from earful.layers.dropout import add_branch, dropout_over_time, kept_rows
from earful.layers.gain import amplify
from earful.layers.padding import zero_padding
from earful.layers.regularisers import Balancer, Whiten, softly_limited
from earful.layers.scaled_linear import scaled_linear
from earful.layers.swoosh import swoosh_l, swoosh_r
from earful.layers.timetable import Scheduled, Timetable
from earful.models.zipformer.attention import AttentionWeights, NonlinearAttention, SelfAttention
from earful.models.zipformer.config import StackSizes, ZipformerConfig

_SKIP_MIXING: Scheduled = {0: 0.2, 4000: 0.05, 16_000: 0}  # For attention and convolution.
_SKIP_FEED_FORWARD: Scheduled = {0: 0.1, 4000: 0.01, 50_000: 0}
_FEED_FORWARD_DROPOUT: Scheduled = {0: 0.3, 20_000: 0.1}


class Bypass(nn.Module):
    """A learned blend, per channel, of a block's input and output."""

    def __init__(self, width: int, timetable: Timetable, skip: Scheduled = 0) -> None:
        super().__init__()
        self.timetable, self.skip = timetable, skip
        self.scale = nn.Parameter(torch.full((width,), 0.5))

    def forward(self, old: Tensor, new: Tensor) -> Tensor:
        scale = softly_limited(self.scale, {0: 0.9, 20_000: 0.2}, 1, self.timetable, self.training)
        kept = kept_rows(old, self.timetable.rate(self.skip), self.training)
        return old.lerp(new, scale if kept is None else scale * kept)


class FeedForward(nn.Module):
    def __init__(self, width: int, hidden: int, timetable: Timetable, dropout: float | None) -> None:
        super().__init__()
        self.now = timetable.now
        self.dropout = _FEED_FORWARD_DROPOUT if dropout is None else dropout
        self.in_proj = nn.Linear(width, hidden)
        self.out_proj = scaled_linear(hidden, width, 0.1)
        self.balance_hidden = Balancer(timetable, (0.3, 1), (0.75, 5))
        self.whiten = Whiten(timetable, {0: 7.5, 20_000: 15})
        if not timetable.regularises:
            amplify({self.in_proj: 2, self.out_proj: 10})

    def forward(self, x: Tensor) -> Tensor:
        hidden = swoosh_l(self.balance_hidden(self.in_proj(x)))
        hidden = dropout_over_time(hidden, self.now(self.dropout), self.training)
        return self.whiten(self.out_proj(hidden))


@block
def _gated(values: Tensor, gate: Tensor, padding: Tensor | None) -> Tensor:
    return zero_padding(values * gate.sigmoid(), padding)


class Convolution(nn.Module):
    def __init__(self, width: int, kernel: int, timetable: Timetable) -> None:
        super().__init__()
        self.in_proj = nn.Linear(width, 2 * width)
        self.depthwise_conv = nn.Conv1d(width, width, kernel, groups=width)
        self.out_proj = scaled_linear(width, width, 0.05)
        self.balance_gate = Balancer(timetable, ({0: 0.05, 8000: 0.025}, 1), (1.5, {0: 5, 8000: 10}))
        self.balance = Balancer(timetable, ({0: 0.1, 8000: 0.05}, 1), ({0: 0.2, 20_000: 0.5}, 10))
        self.whiten = Whiten(timetable, {0: 7.5, 20_000: 15})
        if not timetable.regularises:
            amplify({self.in_proj: 2, self.depthwise_conv: 3, self.out_proj: 20})

    def forward(self, x: Tensor, padding: Tensor | None) -> Tensor:
        values, gate = self.in_proj(x).chunk(2, dim=-1)
        x = _gated(values, self.balance_gate(gate), padding)
        conv = self.depthwise_conv
        x = convolve_time(x, conv.weight, conv.bias, padding=conv.kernel_size[0] // 2, groups=conv.groups)
        return self.out_proj(swoosh_r(self.whiten(self.balance(x))))


class ZipformerLayer(nn.Module):
    def __init__(
        self, config: ZipformerConfig, sizes: StackSizes, timetable: Timetable, skip: Scheduled
    ) -> None:
        super().__init__()
        self.rate = timetable.rate
        width, hidden, dropout = sizes.encoder_dim, sizes.feedforward_dim, config.feedforward_dropout
        self.self_attn_weights = AttentionWeights(sizes, config.pos_dim, timetable)
        self.feed_forward1 = FeedForward(width, 3 * hidden // 4, timetable, dropout)
        self.nonlin_attention = NonlinearAttention(width, timetable)
        self.self_attn1 = SelfAttention(sizes, timetable)
        self.conv_module1 = Convolution(width, sizes.cnn_module_kernel, timetable)
        self.feed_forward2 = FeedForward(width, hidden, timetable, dropout)
        self.bypass_mid = Bypass(width, timetable)
        self.self_attn2 = SelfAttention(sizes, timetable)
        self.conv_module2 = Convolution(width, sizes.cnn_module_kernel, timetable)
        self.feed_forward3 = FeedForward(width, 5 * hidden // 4, timetable, dropout)
        self.norm = BiasNorm(width, timetable)
        self.bypass = Bypass(width, timetable, skip)

        self.balance_nonlin = Balancer(timetable, (0.3, 0.7), ({0: 0.004, 4000: 0.02}, 100), probability=0.05)
        self.balance_ff2 = Balancer(timetable, (0.3, 0.7), ({0: 0, 4000: 0.1}, 2), probability=0.05)
        self.balance_ff3 = Balancer(timetable, (0.3, 0.7), ({0: 0, 4000: 0.2}, 4), probability=0.05)
        self.balance_before_norm = Balancer(timetable, (0.45, 0.55), (0.2, 4))
        self.balance = Balancer(timetable, (0.45, 0.55), (0.1, 4))
        self.whiten = Whiten(timetable, {0: 4, 20_000: 12})
        if not timetable.regularises:
            amplify({part.out_proj: 5 for part in (self.nonlin_attention, self.self_attn1, self.self_attn2)})

    def forward(self, start: Tensor, positions: Tensor, padding: Tensor | None) -> Tensor:
        def kept(skip: Scheduled) -> Tensor | None:
            return kept_rows(start, self.rate(skip), self.training)

        weights = self.self_attn_weights(start, positions, padding)
        attends = kept(_SKIP_MIXING)
        x = start + self.feed_forward1(start)
        x = add_branch(x, self.balance_nonlin(self.nonlin_attention(x, weights)), attends)
        x = add_branch(x, self.self_attn1(x, weights), attends)
        x = add_branch(x, self.conv_module1(x, padding), kept(_SKIP_MIXING))
        x = add_branch(x, self.balance_ff2(self.feed_forward2(x)), kept(_SKIP_FEED_FORWARD))
        x = self.bypass_mid(start, x)
        x = add_branch(x, self.self_attn2(x, weights), attends)
        x = add_branch(x, self.conv_module2(x, padding), kept(_SKIP_MIXING))
        x = add_branch(x, self.balance_ff3(self.feed_forward3(x)), kept(_SKIP_FEED_FORWARD))
        x = self.bypass(start, self.norm(self.balance_before_norm(x)))
        return self.whiten(self.balance(x))
