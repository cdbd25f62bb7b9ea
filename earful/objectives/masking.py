"""Span masks, drawn in the data workers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from earful.batch import Examples
from earful.settings import Settings, setting


@dataclass(frozen=True)
class MaskConfig(Settings):
    mask_prob: float = setting(
        0.65, "spans × span length ÷ frames; spans overlap, so 0.65 masks about half", at_least=0, at_most=1
    )
    mask_length: int = setting(
        10,
        "frames per masked span",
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


@dataclass(frozen=True)
class Masker:
    config: MaskConfig
    count_frames: Callable[[int], int]
    channels: int

    def __call__(self, examples: Examples, rng: np.random.Generator) -> dict[str, Tensor]:
        """Draw `time_mask`, its indices `masked`, and `channel_mask` if that is on."""
        config = self.config
        rows = examples.rows
        frames = self.count_frames(examples.samples)
        mask = span_mask(rows, frames, config.mask_prob, config.mask_length, 2, rng)
        drawn = {"time_mask": torch.from_numpy(mask), "masked": positions(mask)}
        if config.mask_channel_prob:
            mask = span_mask(
                rows, self.channels, config.mask_channel_prob, config.mask_channel_length, 0, rng
            )
            drawn["channel_mask"] = torch.from_numpy(mask)
        return drawn
