"""Running a backbone over whole recordings of any length, in padded batches of bounded size."""

from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from earful.audio.reading import Clip
from earful.batch import FRAME_HOP, FRAME_RATE, SAMPLE_RATE
from earful.data.plan import padded_lengths
from earful.layers.convolution import has_tensor_cores
from earful.layers.graph import to_device
from earful.models.backbone import Backbone
from earful.models.chunks import Chunks
from earful.models.streaming import FeatureStream
from earful.runtime.device import DeviceConfig, choose_dtype, tune
from earful.runtime.prefetch import prefetch, read_ahead
from earful.runtime.world import Place
from earful.settings import setting

EVERY_LAYER = 0  # Their outputs then stand side by side.
_CPU_BATCH = 20  # Seconds. A CPU gains nothing from more, and computes the padding.
_GPU_BATCH_PER_GIB, _LARGEST_GPU_BATCH = 10, 600  # A second takes up to 25 MB.
_SHORTEST_BATCH = SAMPLE_RATE // 10  # Samples. Its clips may all be too short for a frame.
_PAUSE_FRAMES = 10  # Longer than the closure of a stop consonant.
_PAUSE_POWER = 3e-3  # 25 dB below the mean.


@dataclass(frozen=True)
class InferenceConfig(DeviceConfig):
    """Running the model"""

    max_duration: float | None = setting(
        None,
        f"most seconds of audio in one batch; none: {_CPU_BATCH} on a CPU, and on a GPU "
        f"{_GPU_BATCH_PER_GIB} per GiB, up to {_LARGEST_GPU_BATCH}",
        above=0,
    )
    precision: str = setting(
        "auto", "auto: fp32 on a CPU; bf16, or else fp16, on a GPU", choices=("auto", "fp32", "bf16", "fp16")
    )


class _Chunk(NamedTuple):
    audio: Tensor
    kept: slice  # Its own frames of the features. The others are context, which its neighbours keep.
    is_last: bool


class _Padded(NamedTuple):
    chunks: list[_Chunk]
    audio: Tensor


@dataclass(frozen=True)
class Inference:
    backbone: Backbone
    config: InferenceConfig
    device: torch.device
    chunk_seconds: float  # A longer clip is run in chunks of at most this length.
    layer: int | None = None
    place: Place = Place()

    def features(self, clips: Iterable[Clip]) -> Iterator[Tensor]:
        """Yield each clip's (frames, width) in float32, on the device. A very short clip has no frames."""
        return (frames for finished in self.features_by_batch(clips) for frames in finished)

    def features_by_batch(self, clips: Iterable[Clip]) -> Iterator[list[Tensor]]:
        """The same, in lists of the clips that each batch completes."""
        self.backbone.to(self.device)
        tune(self.device)
        workers = 0 if self.device.type == "cpu" else self.place.readers()
        chunks = (chunk for parts in prefetch(self._read, clips, workers) for chunk in parts)
        pieces = []
        for batch in read_ahead(map(self._pad, self._batches(chunks))):
            finished = []
            for chunk, frames in zip(batch.chunks, self._run(batch), strict=True):
                pieces.append(frames)
                if chunk.is_last:
                    finished.append(torch.cat(pieces))
                    pieces = []
            if finished:
                yield finished

    @property
    def frame_rate(self) -> int:
        return self.backbone.frame_rate if self.layer is None else self.backbone.config.frame_rate

    @cached_property
    def _batch_seconds(self) -> float:
        if self.config.max_duration or self.device.type != "cuda":
            return self.config.max_duration or _CPU_BATCH
        gibibytes = torch.cuda.get_device_properties(self.device).total_memory / 2**30
        return min(_GPU_BATCH_PER_GIB * gibibytes, _LARGEST_GPU_BATCH)

    def _read(self, clip: Clip) -> Iterable[_Chunk]:
        """A long clip is read as its chunks are needed."""
        chunks = self._chunks(clip)
        return list(chunks) if clip.samples <= self.chunk_seconds * SAMPLE_RATE else chunks

    def _chunks(self, clip: Clip) -> Iterator[_Chunk]:
        """A chunk ends in a pause, as the training cuts did. Without one it overlaps the next."""
        size = int(self.chunk_seconds * FRAME_RATE)
        stride = FRAME_RATE // self.frame_rate
        own_start = overlap = 0
        while True:
            first = max(0, own_start - overlap)
            remaining = clip.samples - first * FRAME_HOP
            if remaining <= (size + 1) * FRAME_HOP:
                audio = clip.read(first * FRAME_HOP, remaining)
                yield _Chunk(torch.from_numpy(audio), slice((own_start - first) // stride, None), True)
                return
            audio = clip.read(first * FRAME_HOP, (size + 1) * FRAME_HOP)
            join, overlap = _place_join(np.square(audio).reshape(-1, FRAME_HOP).sum(1)[:size])
            join -= join % stride
            overlap -= overlap % stride
            audio = audio[: (join + overlap + 1) * FRAME_HOP]
            yield _Chunk(torch.from_numpy(audio), slice((own_start - first) // stride, join // stride), False)
            own_start = first + join

    def _batches(self, chunks: Iterable[_Chunk]) -> Iterator[list[_Chunk]]:
        batch: list[_Chunk] = []
        longest = 0
        for chunk in chunks:
            length = self._padded_length(chunk)
            if batch and max(longest, length) * (len(batch) + 1) > self._batch_seconds * SAMPLE_RATE:
                yield batch
                batch = []
                longest = 0
            batch.append(chunk)
            longest = max(longest, length)
        if batch:
            yield batch

    def _padded_length(self, chunk: _Chunk) -> int:
        """cuDNN plans each convolution anew for every shape, so a GPU gets the few lengths of the grid."""
        length = max(len(chunk.audio), _SHORTEST_BATCH)
        return int(padded_lengths(np.array(length))) if has_tensor_cores(self.device) else length

    def _pad(self, chunks: list[_Chunk]) -> _Padded:
        length = max(map(self._padded_length, chunks))
        audio = torch.zeros(len(chunks), length, pin_memory=self.device.type == "cuda")
        for row, chunk in zip(audio, chunks, strict=True):
            row[: len(chunk.audio)] = chunk.audio
        return _Padded(chunks, audio)

    def _run(self, batch: _Padded) -> list[Tensor]:
        automatic = self.config.precision == "auto"
        exact = automatic and not has_tensor_cores(self.device)
        dtype = torch.float32 if exact else choose_dtype(self.config.precision, self.device)
        features = self._features(batch, dtype)
        # A model that was trained in bf16 may overflow fp16.
        if automatic and dtype == torch.float16 and not features.isfinite().all():
            features = self._features(batch, torch.float32)
        counter = self.backbone if self.layer is None else self.backbone.frontend
        counts = (max(0, counter.count_frames(len(chunk.audio))) for chunk in batch.chunks)
        rows = zip(batch.chunks, features, counts, strict=True)
        return [row[:count][chunk.kept] for chunk, row, count in rows]

    @torch.no_grad()
    def _features(self, batch: _Padded, dtype: torch.dtype) -> Tensor:
        lengths = to_device(np.array([len(chunk.audio) for chunk in batch.chunks]), self.device)
        audio = batch.audio.to(self.device, self.backbone.mask_vector.dtype, non_blocking=True)
        with nullcontext() if dtype == torch.float32 else torch.autocast(self.device.type, dtype):
            if self.layer == EVERY_LAYER:
                layers = [output.float() for output in self.backbone.each_layer(audio, lengths)]
                return torch.cat(layers, dim=2)
            return self.backbone.extract_features(audio, lengths, self.layer)[0].float()


@dataclass(frozen=True)
class StreamedInference:
    """Each clip goes through a causal backbone as live audio would, in float32."""

    backbone: Backbone
    chunks: Chunks

    def features_by_batch(self, clips: Iterable[Clip]) -> Iterator[list[Tensor]]:
        step = _CPU_BATCH * SAMPLE_RATE
        for clip in clips:
            stream = FeatureStream(self.backbone, self.chunks)
            pieces = (clip.read(at, min(step, clip.samples - at)) for at in range(0, clip.samples, step))
            features = [stream.feed(torch.from_numpy(piece)) for piece in pieces]
            yield [torch.cat([*features, stream.feed(torch.zeros(0), is_last=True)])]


def _place_join(power: np.ndarray) -> tuple[int, int]:
    """From each frame's power, the frame at which to end a chunk, and the frames of overlap on each side."""
    size = len(power)
    earliest = size // 4
    loudness = np.convolve(power, np.ones(_PAUSE_FRAMES) / _PAUSE_FRAMES, "same")
    paused = loudness[earliest : size - _PAUSE_FRAMES // 2] <= _PAUSE_POWER * power.mean()
    if paused.any():
        begin = int(paused.argmax())
        length = int(np.append(paused[begin:], False).argmin())
        return earliest + begin + length // 2, 0
    overlap = min(size // 8, 2 * FRAME_RATE)
    return earliest + int(loudness[earliest : size - overlap].argmin()), overlap
