"""One Zipformer layer."""

import torch
from torch import Tensor, nn

from earful.layers.convolution import convolve_time
from earful.layers.graph import one_graph
from earful.layers.padding import zero_padding
from earful.models.zipformer.attention import AttentionWeights, NonlinearAttention, SelfAttention
from earful.models.zipformer.config import StackSizes, ZipformerConfig
from earful.models.zipformer.regularisers import Balancer, SoftLimit, Whiten
from earful.models.zipformer.scaling import BiasNorm, add_branch, amplify, scaled_linear, swoosh_l, swoosh_r
from earful.models.zipformer.schedules import PassState, Scheduled, Schedules

_SKIP_MIXING: Scheduled = {0: 0.2, 4000: 0.05, 16_000: 0}  # For attention and convolution.
_SKIP_FEED_FORWARD: Scheduled = {0: 0.1, 4000: 0.01, 50_000: 0}
_FEED_FORWARD_DROPOUT: Scheduled = {0: 0.3, 20_000: 0.1}


class Bypass(nn.Module):
    """A learned blend, per channel, of a block's input and output."""

    def __init__(self, width: int, schedules: Schedules, skip: Scheduled = 0) -> None:
        super().__init__()
        self.limit = SoftLimit(schedules, {0: 0.9, 20_000: 0.2}, 1)
        self.skip = schedules.skip(skip)
        self.scale = nn.Parameter(torch.full((width,), 0.5))

    def forward(self, old: Tensor, new: Tensor, state: PassState) -> Tensor:
        scale = self.limit(self.scale, state)
        kept = state.kept_rows(self.skip, old)
        return old.lerp(new, scale if kept is None else scale * kept)


class FeedForward(nn.Module):
    def __init__(self, width: int, hidden: int, schedules: Schedules, dropout: float | None) -> None:
        super().__init__()
        self.dropout = schedules.dropout(hidden, _FEED_FORWARD_DROPOUT if dropout is None else dropout)
        self.in_proj = nn.Linear(width, hidden)
        self.out_proj = scaled_linear(hidden, width, 0.1)
        self.balance_hidden = Balancer(schedules, (0.3, 1), (0.75, 5))
        self.whiten = Whiten(schedules, {0: 7.5, 20_000: 15})
        if not schedules.regularises:
            amplify({self.in_proj: 2, self.out_proj: 10})

    def forward(self, x: Tensor, state: PassState) -> Tensor:
        hidden = swoosh_l(self.balance_hidden(self.in_proj(x), state))
        return self.whiten(self.out_proj(state.dropout(hidden, *self.dropout)), state)


class Convolution(nn.Module):
    def __init__(self, width: int, kernel: int, schedules: Schedules) -> None:
        super().__init__()
        self.in_proj = nn.Linear(width, 2 * width)
        self.depthwise_conv = nn.Conv1d(width, width, kernel, groups=width)
        self.out_proj = scaled_linear(width, width, 0.05)
        self.balance_gate = Balancer(schedules, ({0: 0.05, 8000: 0.025}, 1), (1.5, {0: 5, 8000: 10}))
        self.balance = Balancer(schedules, ({0: 0.1, 8000: 0.05}, 1), ({0: 0.2, 20_000: 0.5}, 10))
        self.whiten = Whiten(schedules, {0: 7.5, 20_000: 15})
        if not schedules.regularises:
            amplify({self.in_proj: 2, self.depthwise_conv: 3, self.out_proj: 20})

    def forward(self, x: Tensor, padding: Tensor | None, state: PassState) -> Tensor:
        values, gate = self.in_proj(x).chunk(2, dim=-1)
        x = zero_padding(values * self.balance_gate(gate, state).sigmoid(), padding)
        conv = self.depthwise_conv
        x = convolve_time(x, conv.weight, conv.bias, padding=conv.kernel_size[0] // 2, groups=conv.groups)
        return self.out_proj(swoosh_r(self.whiten(self.balance(x, state), state)))


class ZipformerLayer(nn.Module):
    def __init__(self, config: ZipformerConfig, sizes: StackSizes, skip: Scheduled) -> None:
        super().__init__()
        self.schedules = schedules = Schedules(config, together=True)
        width = sizes.encoder_dim
        hidden = sizes.feedforward_dim
        dropout = config.feedforward_dropout
        self.self_attn_weights = AttentionWeights(sizes, config.pos_dim, schedules)
        self.feed_forward1 = FeedForward(width, 3 * hidden // 4, schedules, dropout)
        self.nonlin_attention = NonlinearAttention(width, schedules)
        self.self_attn1 = SelfAttention(sizes, schedules)
        self.conv_module1 = Convolution(width, sizes.cnn_module_kernel, schedules)
        self.feed_forward2 = FeedForward(width, hidden, schedules, dropout)
        self.bypass_mid = Bypass(width, schedules)
        self.self_attn2 = SelfAttention(sizes, schedules)
        self.conv_module2 = Convolution(width, sizes.cnn_module_kernel, schedules)
        self.feed_forward3 = FeedForward(width, 5 * hidden // 4, schedules, dropout)
        self.norm = BiasNorm(width, schedules)
        self.bypass = Bypass(width, schedules, skip)

        self.balance_nonlin = Balancer(schedules, (0.3, 0.7), ({0: 0.004, 4000: 0.02}, 100), probability=0.05)
        self.balance_ff2 = Balancer(schedules, (0.3, 0.7), ({0: 0, 4000: 0.1}, 2), probability=0.05)
        self.balance_ff3 = Balancer(schedules, (0.3, 0.7), ({0: 0, 4000: 0.2}, 4), probability=0.05)
        self.balance_before_norm = Balancer(schedules, (0.45, 0.55), (0.2, 4))
        self.balance = Balancer(schedules, (0.45, 0.55), (0.1, 4))
        self.whiten = Whiten(schedules, {0: 4, 20_000: 12})
        self.skips = [schedules.skip(rate) for rate in [_SKIP_MIXING] * 3 + [_SKIP_FEED_FORWARD] * 2]
        if not schedules.regularises:
            amplify({part.out_proj: 5 for part in (self.nonlin_attention, self.self_attn1, self.self_attn2)})

    @one_graph()
    def forward(
        self, start: Tensor, positions: Tensor, padding: Tensor | None, mask: Tensor | None, state: PassState
    ) -> Tensor:
        """`state` is what this layer's `schedules` drew for the pass, and `mask` multiplies the output."""
        attends, conv1, conv2, ff2, ff3 = (state.kept_rows(skip, start) for skip in self.skips)
        weights = self.self_attn_weights(start, positions, padding, state)
        x = start + self.feed_forward1(start, state)
        x = add_branch(x, self.balance_nonlin(self.nonlin_attention(x, weights, state), state), attends)
        x = add_branch(x, self.self_attn1(x, weights, state), attends)
        x = add_branch(x, self.conv_module1(x, padding, state), conv1)
        x = add_branch(x, self.balance_ff2(self.feed_forward2(x, state), state), ff2)
        x = self.bypass_mid(start, x, state)
        x = add_branch(x, self.self_attn2(x, weights, state), attends)
        x = add_branch(x, self.conv_module2(x, padding, state), conv2)
        x = add_branch(x, self.balance_ff3(self.feed_forward3(x, state), state), ff3)
        x = self.bypass(start, self.norm(self.balance_before_norm(x, state), state), state)
        x = self.whiten(self.balance(x, state), state)
        return x if mask is None else x * mask
