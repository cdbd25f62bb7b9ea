"""One ONNX graph, for any number of rows and samples."""

import json
import logging
import re
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import onnxruntime
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from earful.batch import SAMPLE_RATE
from earful.errors import optional_package
from earful.interop.exportable import Exportable, Runner
from earful.text.rule import BOUNDARY
from earful.text.vocabulary import Vocabulary

logger = logging.getLogger(__name__)


class Input(NamedTuple):
    example: Tensor
    free_axes: dict[int, str]  # Those of any size, and their names.


def write_onnx(model: Exportable, path: Path) -> Runner:
    inputs = {
        "waveforms": Input(torch.zeros(3, 3 * SAMPLE_RATE), {0: "batch", 1: "samples"}),
        "lengths": Input(torch.full((3,), 3 * SAMPLE_RATE), {0: "batch"}),
    }
    outputs = ["log_probs" if model.ctc else "features", "frame_lengths"]
    write_graph(model, path, inputs, outputs, model.vocabulary)
    return open_onnx(model, path)


def open_onnx(model: Exportable, path: Path) -> Runner:
    session = open_session(path)
    return lambda rows: run_padded(session, rows)


def write_graph(
    module: nn.Module,
    path: Path,
    inputs: Mapping[str, Input],
    outputs: Sequence[str],
    vocabulary: Vocabulary | None,
    metadata: Mapping[str, object] | None = None,
) -> None:
    optional_package("onnxscript", "onnx", "An export to ONNX")
    logger.info("Tracing the model. A Zipformer takes several minutes.")
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            module,
            tuple(each.example for each in inputs.values()),
            input_names=list(inputs),
            output_names=outputs,
            dynamic_shapes=tuple(each.free_axes for each in inputs.values()),
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph.all_nodes():  # The exporter has inlined all functions.
        node.metadata_props.clear()  # The stack traces there name this machine's source files.
    program.model.metadata_props.update({name: str(value) for name, value in (metadata or {}).items()})
    if vocabulary:
        program.model.metadata_props["tokens"] = json.dumps(list(vocabulary.tokens), ensure_ascii=False)
    program.save(path)


def open_session(path: Path) -> Any:
    """On as many threads as torch has, which rest between calls, so that the two speeds can be compared."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def run_padded(session: Any, rows: list[Tensor]) -> list[Tensor]:
    """For a graph that takes a batch and its lengths, and returns the same."""
    batch, lengths = (each.name for each in session.get_inputs())
    inputs = {batch: pad_sequence(rows, batch_first=True), lengths: torch.tensor([len(row) for row in rows])}
    outputs, frames = session.run(None, {name: tensor.numpy() for name, tensor in inputs.items()})
    return [torch.from_numpy(row[:count]) for row, count in zip(outputs, frames, strict=True)]


def token_table(vocabulary: Vocabulary) -> str:
    """The text of tokens.txt, in Kaldi's format. A space within a token would read as the end of it."""
    spelt = (re.sub(r"\s", BOUNDARY, token) for token in vocabulary.tokens)
    return "".join(f"{token} {id}\n" for id, token in enumerate(spelt))
