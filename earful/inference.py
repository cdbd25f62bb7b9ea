"""Running a backbone over whole recordings of any length, in padded batches of bounded size."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from earful.batch import FRAME_HOP, FRAME_RATE, SAMPLE_RATE
from earful.config import Settings, setting
from earful.data.audio import Clip
from earful.models.backbone import Backbone
from earful.prefetch import read_ahead
from earful.training.device import choose_dtype, keep_heap

_CPU_BATCH, _GPU_BATCH = 20, 120  # Seconds. A CPU gains nothing from more, and computes the padding.
_PAUSE_FRAMES = 10  # Longer than the closure of a stop consonant.
_PAUSE_POWER = 3e-3  # 25 dB below the mean.


@dataclass(frozen=True)
class InferenceConfig(Settings):
    """Running the model"""

    max_duration: float | None = setting(
        None,
        f"most seconds of audio in one batch; none: {_CPU_BATCH} on a CPU, {_GPU_BATCH} on a GPU",
        above=0,
    )
    precision: str = setting(
        "auto", "auto: fp32 on a CPU; bf16, or else fp16, on a GPU", choices=("auto", "fp32", "bf16", "fp16")
    )


class _Chunk(NamedTuple):
    clip: int
    audio: Tensor
    kept: slice  # Its own frames. The others are context, which its neighbours keep.


@dataclass(frozen=True)
class Inference:
    backbone: Backbone
    config: InferenceConfig
    device: torch.device
    chunk_seconds: float  # A longer clip is run in chunks of at most this length.
    layer: int | None = None

    def features(self, clips: Iterable[Clip]) -> Iterator[Tensor]:
        """Yield each clip's (frames, width) in float32, on the device. A very short clip has no frames."""
        self.backbone.to(self.device)
        if self.device.type == "cpu":
            keep_heap()
        chunks = (chunk for number, clip in enumerate(clips) for chunk in self._chunks(number, clip))
        pieces = (piece for batch in read_ahead(self._batches(chunks)) for piece in self._run(batch))
        for _, parts in groupby(pieces, key=lambda piece: piece[0]):
            yield torch.cat([frames for _, frames in parts])

    def _chunks(self, number: int, clip: Clip) -> Iterator[_Chunk]:
        """A chunk ends in a pause, as the training cuts did. Without one it overlaps the next."""
        size = int(self.chunk_seconds * FRAME_RATE)
        own_start = overlap = 0
        while True:
            first = max(0, own_start - overlap)
            remaining = clip.samples - first * FRAME_HOP
            if remaining <= (size + 1) * FRAME_HOP:
                audio = clip.read(first * FRAME_HOP, remaining)
                yield _Chunk(number, torch.from_numpy(audio), slice(own_start - first, None))
                return
            audio = clip.read(first * FRAME_HOP, (size + 1) * FRAME_HOP)
            join, overlap = _place_join(np.square(audio).reshape(-1, FRAME_HOP).sum(1)[:size])
            audio = audio[: (join + overlap + 1) * FRAME_HOP]
            yield _Chunk(number, torch.from_numpy(audio), slice(own_start - first, join))
            own_start = first + join

    def _batches(self, chunks: Iterable[_Chunk]) -> Iterator[list[_Chunk]]:
        seconds = self.config.max_duration or (_CPU_BATCH if self.device.type == "cpu" else _GPU_BATCH)
        batch: list[_Chunk] = []
        for chunk in chunks:
            longest = max(len(member.audio) for member in [*batch, chunk])
            if batch and longest * (len(batch) + 1) > seconds * SAMPLE_RATE:
                yield batch
                batch = []
            batch.append(chunk)
        if batch:
            yield batch

    @torch.no_grad()
    def _run(self, batch: list[_Chunk]) -> list[tuple[int, Tensor]]:
        lengths = torch.tensor([len(chunk.audio) for chunk in batch])
        # The extra row, dropped again, lengthens a batch of clips that are all too short for a frame.
        audio = pad_sequence(
            [*(chunk.audio for chunk in batch), torch.zeros(SAMPLE_RATE // 10)], batch_first=True
        )[:-1]
        exact = self.config.precision == "auto" and self.device.type == "cpu"
        dtype = torch.float32 if exact else choose_dtype(self.config.precision, self.device)
        with torch.autocast(self.device.type, dtype, enabled=dtype != torch.float32):
            features, frames = self.backbone.extract_features(
                audio.to(self.device), lengths.to(self.device), self.layer
            )
        rows = zip(batch, features.float(), frames.tolist(), strict=True)
        return [(chunk.clip, row[:count][chunk.kept]) for chunk, row, count in rows]


def _place_join(power: np.ndarray) -> tuple[int, int]:
    """From each frame's power, the frame at which to end a chunk, and the frames of overlap on each side."""
    size, earliest = len(power), len(power) // 4
    loudness = np.convolve(power, np.ones(_PAUSE_FRAMES) / _PAUSE_FRAMES, "same")
    paused = loudness[earliest : size - _PAUSE_FRAMES // 2] <= _PAUSE_POWER * power.mean()
    if paused.any():
        begin = int(paused.argmax())
        length = int(np.append(paused[begin:], False).argmin())
        return earliest + begin + length // 2, 0
    overlap = min(size // 8, 2 * FRAME_RATE)
    return earliest + int(loudness[earliest : size - overlap].argmin()), overlap
