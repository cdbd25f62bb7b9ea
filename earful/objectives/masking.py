"""Span masks, drawn in the data workers."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from earful.batch import Examples
from earful.models.backbone import Backbone
from earful.settings import Settings, setting


@dataclass(frozen=True)
class MaskConfig(Settings):
    mask_prob: float = setting(
        0.65, "spans × span length ÷ frames; spans overlap, so 0.65 masks about half", at_least=0, at_most=1
    )
    mask_length: int = setting(
        10,
        "20 ms steps per masked span",
        at_least=1,
        needs=("--mask-prob above 0", lambda config: config.mask_prob),
    )
    mask_channel_prob: float = setting(0.0, "as --mask-prob, along the channels", at_least=0, at_most=1)
    mask_channel_length: int = setting(
        10,
        "channels per masked span",
        at_least=1,
        needs=("--mask-channel-prob above 0", lambda config: config.mask_channel_prob),
    )


def span_frames(mask_length: int, stride: int, rng: np.random.Generator) -> int:
    """The frames that last as long as --mask-length. Half a frame is rounded at random."""
    return max(1, (mask_length + int(rng.integers(stride))) // stride)


def span_mask(
    rows: int, size: int, prob: float, span: int, min_spans: int, rng: np.random.Generator
) -> np.ndarray:
    """Return a (rows, size) mask in which every row has the same number of true entries."""
    mask = np.zeros((rows, size), dtype=bool)
    for row in mask:
        spans = min(size, max(min_spans, int(prob * size / span + rng.random())))
        places = size - span if size - span > spans else min(spans + 1, size)
        covered = rng.choice(places, spans, replace=False)[:, None] + np.arange(span)
        row[covered[covered < size]] = True
    fewest = mask.sum(1).min()
    for row in mask:
        masked = np.flatnonzero(row)
        row[rng.choice(masked, len(masked) - fewest, replace=False)] = False
    return mask


def padded_span_mask(
    lengths: Sequence[int], size: int, prob: float, span: int, rng: np.random.Generator
) -> Tensor:
    """(rows, size): each row is masked within its own length."""
    mask = np.zeros((len(lengths), size), dtype=bool)
    for row, length in zip(mask, lengths, strict=True):
        row[:length] = span_mask(1, length, prob, span, 0, rng)
    return torch.from_numpy(mask)


def positions(mask: np.ndarray) -> Tensor:
    """The (rows, count) indices of the true entries. With them the model needs no boolean indexing."""
    return torch.from_numpy(np.nonzero(mask)[1].reshape(len(mask), -1).copy())


class Masker:
    def __init__(self, config: MaskConfig, backbone: Backbone) -> None:
        self.config = config
        self.count_frames = backbone.frontend.count_frames
        self.stride = backbone.frontend.stride
        self.channels = backbone.encoder.input_dim

    def __call__(self, examples: Examples, rng: np.random.Generator) -> dict[str, Tensor]:
        """Draw `time_mask`, its indices `masked`, and `channel_mask` if that is on."""
        config = self.config
        rows = examples.rows
        frames = self.count_frames(examples.samples)
        span = span_frames(config.mask_length, self.stride, rng)
        mask = span_mask(rows, frames, config.mask_prob, span, 2, rng)
        drawn = {"time_mask": torch.from_numpy(mask), "masked": positions(mask)}
        if config.mask_channel_prob:
            mask = span_mask(
                rows, self.channels, config.mask_channel_prob, config.mask_channel_length, 0, rng
            )
            drawn["channel_mask"] = torch.from_numpy(mask)
        return drawn
