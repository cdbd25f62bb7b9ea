"""Padded batches. `None` stands for "no padding" throughout, and costs nothing."""

import torch
from torch import Tensor


def padding_mask(lengths: Tensor | None, size: int) -> Tensor | None:
    """(batch,) lengths -> (batch, size), true where padded."""
    return None if lengths is None else torch.arange(size, device=lengths.device) >= lengths[:, None]


def zero_padding(x: Tensor, padding: Tensor | None) -> Tensor:
    """`x` is (batch, time, channels)."""
    return x if padding is None else x.masked_fill(padding[..., None], 0)


def gather_frames(x: Tensor, frames: Tensor) -> Tensor:
    """(rows, all frames, width), (rows, count) -> (rows, count, width)"""
    return x.gather(1, frames[..., None].expand(-1, -1, x.size(2)))


def centre_over_time(x: Tensor, lengths: Tensor | None) -> tuple[Tensor, Tensor | int]:
    """Remove each row's mean over its own frames from `x`, (batch, time, channels).

    Padded frames come back as zeros. Also returns the number of frames, shaped to divide sums over time.
    """
    padding = padding_mask(lengths, x.size(1))
    count = x.size(1) if lengths is None else lengths.clamp(min=1)[:, None, None]
    mean = zero_padding(x, padding).sum(1, keepdim=True) / count
    return zero_padding(x - mean, padding), count


def standardise_over_time(x: Tensor, lengths: Tensor | None, eps: float = 1e-5) -> Tensor:
    centred, count = centre_over_time(x, lengths)
    return centred * (centred.square().sum(1, keepdim=True) / count + eps).rsqrt()


def extend_with_edges(x: Tensor, lengths: Tensor | None, before: int, after: int) -> Tensor:
    """Lengthen (batch, time, channels) by repeating each row's first frame and its own last one."""
    frames = torch.arange(-before, x.size(1) + after, device=x.device)
    if lengths is None:
        return x.index_select(1, frames.clamp(0, x.size(1) - 1)) if before or after else x
    frames = frames.minimum(lengths[:, None] - 1).clamp(min=0)
    return x.gather(1, frames[..., None].expand(-1, -1, x.size(2)))
