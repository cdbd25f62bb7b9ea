"""Output adapters, which lie between the encoder and a recogniser's heads, and train with the heads."""

import torch.nn.functional as F
from torch import Tensor, nn

from earful.errors import UserError
from earful.layers.attention import attend
from earful.layers.convolution import convolve_time
from earful.layers.dropout import dropout
from earful.layers.graph import one_graph
from earful.layers.linear import Linear, small_linear
from earful.layers.padding import standardise_over_time, zero_padding
from earful.layers.precision import LayerNorm

_CONV_KERNEL = 5


class _Halving(nn.Module):
    """Norm, a strided convolution, and GLU."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = LayerNorm(width)
        self.conv = nn.Conv1d(width, 2 * width, kernel_size=3)

    def forward(self, x: Tensor, padding: Tensor | None) -> Tensor:
        x = zero_padding(self.norm(x), padding)  # In transformers, the padding reaches a row's last frame.
        return F.glu(convolve_time(x, self.conv.weight, self.conv.bias, stride=2, padding=1))


class AttentionAdapter(nn.Module):
    """w2v-BERT 2.0's: one Transformer layer, at half the frame rate."""

    stride = 2

    def __init__(self, input_dim: int, width: int, heads: int, ffn_dim: int, dropout_p: float) -> None:
        super().__init__()
        if width % heads:
            raise UserError(
                f"--output-adapter-dim {width} must be a multiple of the encoder's {heads} heads."
            )
        self.output_dim = width
        self.heads = heads
        self.dropout_p = dropout_p
        narrows = width != input_dim
        self.projection = small_linear(input_dim, width) if narrows else nn.Identity()
        self.projection_norm = LayerNorm(width) if narrows else nn.Identity()
        self.residual = _Halving(width)
        self.attention_in = _Halving(width)
        self.qkv = small_linear(width, 3 * width)
        self.attention_out = small_linear(width, width)
        self.feed_forward_norm = LayerNorm(width)
        self.expand = small_linear(width, ffn_dim)
        self.contract = small_linear(ffn_dim, width)

    @one_graph(draws=True)
    def forward(self, x: Tensor, padding: Tensor | None) -> Tensor:
        x = self.projection_norm(self.projection(x))
        projected = self.qkv(self.attention_in(x, padding)).unflatten(-1, (3, self.heads, -1))
        query, key, value = (part.transpose(1, 2) for part in projected.unbind(2))
        mixed = attend(query, key, value, None if padding is None else padding[:, :: self.stride], None, 0)
        x = self.residual(x, padding) + self._dropout(self.attention_out(mixed.transpose(1, 2).flatten(2)))
        expanded = self._dropout(F.relu(self.expand(self.feed_forward_norm(x))))
        return x + self._dropout(self.contract(expanded))

    def _dropout(self, x: Tensor) -> Tensor:
        return dropout(x, self.dropout_p, self.training)


class ConvAdapter(nn.Module):
    """A few convolutions, which learn to spell from a frozen layer at a small part of that layer's cost."""

    stride = 1

    def __init__(self, input_dim: int, width: int, depth: int, dropout_p: float) -> None:
        super().__init__()
        self.output_dim = width
        self.dropout_p = dropout_p
        self.projection = Linear(input_dim, width)
        self.norms = nn.ModuleList(LayerNorm(width) for _ in range(depth))
        self.convs = nn.ModuleList(nn.Conv1d(width, width, _CONV_KERNEL) for _ in range(depth))
        self.norm = LayerNorm(width)

    @one_graph(draws=True)
    def forward(self, x: Tensor, padding: Tensor | None) -> Tensor:
        # A few channels of a large model are many times the size of the others, and would drown them.
        x = standardise_over_time(x.float(), None if padding is None else (~padding).sum(1))
        x = self.projection(dropout(x, self.dropout_p, self.training))
        for norm, conv in zip(self.norms, self.convs, strict=True):
            assert isinstance(conv, nn.Conv1d)
            normed = zero_padding(norm(x), padding)
            branch = F.gelu(convolve_time(normed, conv.weight, conv.bias, padding=_CONV_KERNEL // 2))
            x = x + dropout(branch, self.dropout_p, self.training)
        return self.norm(x)


OutputAdapter = AttentionAdapter | ConvAdapter
