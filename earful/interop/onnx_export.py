"""One ONNX graph, for any number of rows and samples."""

import json
import logging
import warnings
from pathlib import Path

import onnxruntime
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from earful.batch import SAMPLE_RATE
from earful.errors import optional_package
from earful.interop.exportable import Exportable, Runner

logger = logging.getLogger(__name__)


def write_onnx(model: Exportable, path: Path) -> Runner:
    optional_package("onnxscript", "onnx", "--format onnx")
    example = torch.zeros(3, 3 * SAMPLE_RATE), torch.full((3,), 3 * SAMPLE_RATE)
    logger.info("Tracing the model. A Zipformer takes several minutes.")
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            model,
            example,
            input_names=["waveforms", "lengths"],
            output_names=["log_probs" if model.ctc else "features", "frame_lengths"],
            dynamic_shapes=({0: "batch", 1: "samples"}, {0: "batch"}),
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph.all_nodes():  # The exporter has inlined all functions.
        node.metadata_props.clear()  # The stack traces there name this machine's source files.
    if model.vocabulary:
        program.model.metadata_props["tokens"] = json.dumps(list(model.vocabulary.tokens), ensure_ascii=False)
    program.save(path)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])

    def run(rows: list[Tensor]) -> list[Tensor]:
        audio = pad_sequence(rows, batch_first=True)
        lengths = torch.tensor([len(row) for row in rows])
        outputs, frames = session.run(None, {"waveforms": audio.numpy(), "lengths": lengths.numpy()})
        return [torch.from_numpy(row[:count]) for row, count in zip(outputs, frames, strict=True)]

    return run
