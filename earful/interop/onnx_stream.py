"""A causal model's next chunk as an ONNX graph, with the inputs that sherpa-onnx gives WeNet's models."""

import logging
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from earful.batch import FRAME_RATE
from earful.errors import UserError
from earful.interop.exportable import Exportable, Runner
from earful.interop.onnx_export import Input, open_session, write_graph
from earful.models.chunks import Cache, LayerCaches
from earful.models.streaming import MELS_PER_FRAME, ChunkEncoder, whole_chunks

logger = logging.getLogger(__name__)


class _NextChunk(nn.Module):
    """A caller only passes the caches on, so they may have the shapes that sherpa-onnx insists on."""

    def __init__(self, model: Exportable) -> None:
        super().__init__()
        assert model.chunks
        self.model = model
        self.next_chunk = ChunkEncoder(model.backbone, model.chunks)
        self.chunks = model.chunks
        self.encoder = self.next_chunk.encoder
        self.shapes = [cache.frames.shape for cache in self.encoder.empty_caches(model.chunks)[0]]

    def forward(
        self, mel: Tensor, offset: Tensor, left: Tensor, attention: Tensor, convolution: Tensor, mask: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """`offset` counts 20 ms frames, and begins at `left`. It tells all that `mask` would."""
        stacked = attention, convolution
        by_kind = [
            each.reshape(-1, *shape).unbind() for each, shape in zip(stacked, self.shapes, strict=True)
        ]
        caches = [LayerCaches(*map(Cache, layer)) for layer in zip(*by_kind, strict=True)]
        features = self.next_chunk(mel, caches, (offset - left) // self.encoder.stride)
        new_attention = torch.stack([layer.attention.frames for layer in caches])
        new_convolution = torch.stack([layer.convolution.frames for layer in caches])
        return (
            self.model.head(features),
            new_attention.view_as(attention),
            new_convolution.view_as(convolution),
        )

    def metadata(self) -> dict[str, int]:
        config = self.encoder.config
        stride = self.encoder.stride
        return {
            "head": 1,
            "num_blocks": config.encoder_layers,
            "output_size": config.encoder_embed_dim // stride,
            "cnn_module_kernel": stride * (config.depthwise_kernel - 1) + 1,
            "subsampling_factor": MELS_PER_FRAME,
            "right_context": MELS_PER_FRAME - 1,
            "vocab_size": len(self.model.vocabulary.tokens) if self.model.vocabulary else 0,
        }

    def first_inputs(self) -> dict[str, Tensor]:
        size, left = self.chunks
        sizes = self.metadata()
        layers, width = sizes["num_blocks"], sizes["output_size"]
        return {
            "filter_banks": torch.zeros(1, MELS_PER_FRAME * size, self.next_chunk.frontend.bands.size(1)),
            "offset": torch.tensor([left]),
            "left_context_frames": torch.tensor([left]),
            "attention_cache": torch.zeros(layers, 1, left, 2 * width),
            "convolution_cache": torch.zeros(layers, 1, width, sizes["cnn_module_kernel"] - 1),
            "mask": torch.ones(1, 1, left + size, dtype=torch.bool),
        }


def write_stream(model: Exportable, path: Path) -> Runner:
    graph = _NextChunk(model).eval()
    size, left = graph.chunks
    if left == 0 or left % size:
        raise UserError(f"For an export, --left-context-frames must be a multiple of {size}, and above 0.")
    inputs = {name: Input(example, {}) for name, example in graph.first_inputs().items()}
    outputs = ["log_probs" if model.ctc else "features", "next_attention_cache", "next_convolution_cache"]
    write_graph(graph, path, inputs, outputs, model.vocabulary, graph.metadata())
    logger.info("The graph takes %d ms of filter banks at a time.", 1000 * size // FRAME_RATE)
    if model.silent_as_blank:
        logger.info(
            "In sherpa-onnx, load it with OnlineRecognizer.from_wenet_ctc, and give chunk_size=%d, "
            "num_left_chunks=%d, feature_dim=%d.",
            size,
            left // size,
            inputs["filter_banks"].example.size(2),
        )
    return open_stream(model, path)


def open_stream(model: Exportable, path: Path) -> Runner:
    session = open_session(path)
    graph = _NextChunk(model)

    def run(row: Tensor) -> Tensor:
        inputs = {name: tensor.numpy() for name, tensor in graph.first_inputs().items()}
        mel = graph.next_chunk.frontend.causal_mel(whole_chunks(row, graph.chunks)[None])
        outputs = []
        for chunk in mel.split(MELS_PER_FRAME * graph.chunks.size, dim=1):
            inputs["filter_banks"] = chunk.numpy()
            output, inputs["attention_cache"], inputs["convolution_cache"] = session.run(None, inputs)
            inputs["offset"] += graph.chunks.size
            outputs.append(output[0])
        return torch.from_numpy(np.concatenate(outputs))

    return lambda rows: list(map(run, rows))
