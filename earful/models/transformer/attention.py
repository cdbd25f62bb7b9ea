"""Scaled dot-product attention, with the best kernel for the device."""

import torch
import torch.nn.functional as F
from torch import Tensor

from earful.layers.dropout import dropout


def attend(query: Tensor, key: Tensor, value: Tensor, padding: Tensor | None, dropout_p: float) -> Tensor:
    """All of shape (batch, heads, frames, size); `padding` is (batch, frames), true where padded."""
    if query.device.type != "cpu" or dropout_p == 0:
        visible = None if padding is None else ~padding[:, None, None, :]
        return F.scaled_dot_product_attention(query, key, value, attn_mask=visible, dropout_p=dropout_p)
    # The CPU's fused kernel has no dropout, and torch's fallback works in float32 throughout.
    scores = (query * query.size(-1) ** -0.5) @ key.transpose(-1, -2)
    if padding is not None:
        scores = scores.masked_fill(padding[:, None, None, :], torch.finfo(scores.dtype).min)
    return dropout(scores.softmax(-1), dropout_p, training=True) @ value
