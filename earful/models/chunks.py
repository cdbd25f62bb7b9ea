"""Streaming by dynamic chunks (Zhang et al., 2020): a frame sees its chunk, and some frames before it."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from earful.errors import UserError
from earful.settings import Settings, flag, setting

UNLIMITED = -1
_CAUSAL = ("--causal 1", lambda settings: settings.causal)


@dataclass(frozen=True)
class CausalConfig(Settings):
    causal: bool = setting(
        False, "a model that can stream; it needs --encoder conformer --frontend kaldi", architecture=True
    )


@dataclass(frozen=True)
class DynamicChunkConfig(CausalConfig):
    chunk_size: tuple[int, ...] = setting(
        (16, 32, 64, UNLIMITED),
        "frames of 20 ms in a chunk; each micro-batch draws one of these; -1: the whole clip",
        at_least=UNLIMITED,
        needs=_CAUSAL,
    )
    left_context_frames: tuple[int, ...] = setting(
        (64, 128, 256, UNLIMITED),
        "frames of 20 ms that a chunk sees before it, drawn likewise; -1: all",
        at_least=UNLIMITED,
        needs=_CAUSAL,
    )

    def draw_chunks(self) -> "Chunks":
        """On the host, so that a GPU never has to be waited for."""
        size, left = (
            choices[int(torch.randint(len(choices), (), device="cpu"))]
            for choices in (self.chunk_size, self.left_context_frames)
        )
        return Chunks(size, left)


@dataclass(frozen=True)
class StreamConfig(Settings):
    chunk_size: int | None = setting(
        None,
        "stream a causal model in chunks of so many frames of 20 ms; none: do not stream or, where it "
        "must, the smallest that it was trained with",
        at_least=1,
    )
    left_context_frames: int | None = setting(
        None, "frames that a chunk sees before it; none: the fewest of training, in whole chunks", at_least=0
    )

    @property
    def streams(self) -> bool:
        return self.chunk_size is not None or self.left_context_frames is not None


class Chunks(NamedTuple):
    """Both count frames of 20 ms, at either frame rate."""

    size: int
    left: int

    def check(self, stride: int) -> None:
        if self.size == 0:
            raise UserError("--chunk-size must not be 0. A chunk of 16 frames is 320 ms.")
        for name, frames in zip(("chunk_size", "left_context_frames"), self, strict=True):
            if frames != UNLIMITED and frames % stride:
                raise UserError(f"With --frame-rate 25, {flag(name)} must be even, not {frames}.")

    def visible(self, places: Tensor, stride: int) -> Tensor:
        """For each of the encoder's frames at `places`, the first that it sees and the one after its last.

        (1, frames) -> (1, frames, 2)
        """
        frames = places.size(1)
        size = frames if self.size == UNLIMITED else self.size // stride
        left = frames if self.left == UNLIMITED else self.left // stride
        start = places - places % size
        return torch.stack([start - left, start + size], dim=2)


def hidden_keys(visible: Tensor, keys: int, padding: Tensor | None) -> Tensor:
    """(batch or 1, queries, keys), true where a query must not see a key."""
    places = torch.arange(keys, device=visible.device)
    hidden = (places < visible[..., :1]) | (places >= visible[..., 1:])
    if padding is None:
        return hidden
    # A padded query keeps its keys, since a softmax over none gives NaN.
    return hidden | (padding[:, None, :] & ~padding[:, :, None])


@dataclass
class Cache:
    """The latest frames of a stream that a module has read. It begins as zeros, and keeps its length."""

    frames: Tensor  # (batch, frames, width)

    def extend(self, new: Tensor) -> Tensor:
        """Return the cached frames and the new ones."""
        joined = torch.cat([self.frames.to(new.dtype), new], dim=1)
        self.frames = joined[:, new.size(1) :]
        return joined


class LayerCaches(NamedTuple):
    attention: Cache  # Keys beside values. The keys are not rotated, so no angle grows with the stream.
    convolution: Cache
