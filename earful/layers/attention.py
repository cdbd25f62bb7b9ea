"""Attention, with the best kernel for the device."""

import torch
import torch.nn.functional as F
from torch import Tensor

from earful.layers.dropout import dropout


def attend(
    query: Tensor, key: Tensor, value: Tensor, padding: Tensor | None, bias: Tensor | None, dropout_p: float
) -> Tensor:
    """Scaled dot-product attention.

    All are (batch, heads, frames, size). `padding` is true at the keys to leave out. It is (batch, keys), or
    (batch, queries, keys). `bias` is added to the scores, which are (batch, heads, queries, keys).
    """
    key_padding = None
    if padding is not None:
        key_padding = padding[:, None, None, :] if padding.dim() == 2 else padding[:, None]
    bias = None if bias is None else bias.to(query.dtype)
    lowest = torch.finfo(query.dtype).min
    # The CPU's fused kernel has no dropout and no gradient for a bias, and torch's fallback is in float32.
    if query.device.type != "cpu" or not (dropout_p or (bias is not None and bias.requires_grad)):
        if bias is None:
            mask = None if key_padding is None else ~key_padding
        else:
            mask = bias if key_padding is None else torch.where(key_padding, lowest, bias)
        return F.scaled_dot_product_attention(query, key, value, attn_mask=mask, dropout_p=dropout_p)
    scores = (query * query.size(-1) ** -0.5) @ key.transpose(-1, -2)
    if bias is not None:
        scores = scores + bias
    if key_padding is not None:
        scores = scores.masked_fill(key_padding, lowest)
    return dropout(scores.softmax(-1), dropout_p, training=True) @ value
