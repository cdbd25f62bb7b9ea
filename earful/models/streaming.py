"""A causal backbone over audio that arrives in pieces. It gives what one pass with a chunk mask gives."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from earful.batch import FRAME_HOP, FRAME_WINDOW
from earful.errors import UserError
from earful.models.backbone import Backbone
from earful.models.chunks import UNLIMITED, Chunks, DynamicChunkConfig, LayerCaches, StreamConfig
from earful.models.conformer.encoder import Conformer
from earful.models.fbank_frontend import MEL_HOP, count_mel_frames
from earful.models.kaldi_frontend import DELAY, KaldiFrontend

MELS_PER_FRAME = 2  # At 50 Hz.
_MOST_FRAMES_AT_ONCE = 512  # Attention's work on them grows with their square.


def chunks_for(backbone: Backbone, asked: StreamConfig) -> Chunks:
    """What is not asked for is the least that the model was trained with."""
    encoder = backbone.encoder
    if not isinstance(encoder, Conformer) or not encoder.config.causal:
        raise UserError(
            f"This {type(encoder).__name__} cannot stream. Only a Conformer that was trained with "
            "--causal 1 can."
        )
    size, left = (
        min(set(getattr(encoder.config, name)) - {UNLIMITED} or getattr(DynamicChunkConfig, name)[:1])
        for name in ("chunk_size", "left_context_frames")
    )
    size = asked.chunk_size or size
    left += -left % size  # An export needs whole chunks.
    chunks = Chunks(size, left if asked.left_context_frames is None else asked.left_context_frames)
    chunks.check(encoder.stride)
    return chunks


def whole_chunks(samples: Tensor, chunks: Chunks) -> Tensor:
    """Filled up with silence, for a runtime that takes no shorter chunk at the end."""
    overhang = FRAME_WINDOW - MEL_HOP
    return F.pad(samples, (0, -len(samples) % (chunks.size * FRAME_HOP) + overhang))


class ChunkEncoder(nn.Module):
    """The backbone from its filter banks on, for the next chunks of one stream."""

    def __init__(self, backbone: Backbone, chunks: Chunks) -> None:
        super().__init__()
        assert isinstance(backbone.encoder, Conformer)
        self.backbone = backbone
        self.encoder = backbone.encoder
        self.frontend = next(part for part in backbone.frontend.modules() if isinstance(part, KaldiFrontend))
        self.chunks = chunks

    def forward(self, mel: Tensor, caches: list[LayerCaches], frames_before: Tensor | int) -> Tensor:
        """(1, 100 Hz frames, bins) -> (1, the encoder's frames, width). Only the last chunk may be short."""
        backbone = self.backbone
        frames = mel.reshape(1, -1, backbone.frontend.output_dim).to(backbone.mask_vector.dtype)
        x = backbone.projection(backbone.norm(frames).to(frames.dtype))
        return self.encoder.continue_stream(x, self.chunks, caches, frames_before)


class FeatureStream:
    """It holds the caches and less than a chunk of audio, however long the stream is."""

    def __init__(self, backbone: Backbone, chunks: Chunks) -> None:
        self._model = ChunkEncoder(backbone, chunks)
        self._caches = self._model.encoder.empty_caches(chunks)
        self._audio = torch.zeros(1, DELAY, device=backbone.mask_vector.device)
        self._frames = 0  # The encoder's, so far.

    @torch.no_grad()
    def feed(self, samples: Tensor, is_last: bool = False) -> Tensor:
        """(samples,) at 16 kHz -> (frames, width), for each chunk that they complete."""
        model = self._model
        self._audio = torch.cat([self._audio, samples.to(self._audio)[None]], dim=1)
        chunk = model.chunks.size * MELS_PER_FRAME
        most = max(1, _MOST_FRAMES_AT_ONCE // model.chunks.size) * chunk
        unit = model.encoder.stride * MELS_PER_FRAME if is_last else chunk
        outputs = [self._audio.new_zeros(0, model.encoder.output_dim)]
        while (ready := count_mel_frames(self._audio.size(1) - DELAY)) >= unit:
            outputs.append(self._encode(min(ready - ready % unit, most)))
        return torch.cat(outputs).float()

    def _encode(self, mel_frames: int) -> Tensor:
        if self._frames == 0:  # As in `causal_mel`.
            self._audio[:, :DELAY] = self._audio[:, DELAY : 2 * DELAY].flip(1)
        mel = self._model.frontend.log_mel(self._audio[:, : (mel_frames - 1) * MEL_HOP + FRAME_WINDOW])
        output = self._model(mel, self._caches, self._frames)[0]
        self._audio = self._audio[:, mel_frames * MEL_HOP :]
        self._frames += len(output)
        return output
