"""Dynamic int8 quantisation of an ONNX graph: weights are stored in 8 bits, and inputs rounded to them."""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from torch import nn

from earful.errors import UserError
from earful.models.backbone import Backbone

_LARGEST_FILE = 1.9e9  # Bytes. A protocol buffer holds 2 GB.


def quantise(path: Path, backbone: Backbone) -> None:
    """Replace a graph that holds this backbone, and that is alone in its folder.

    Only the linear maps of the encoder and its adapter are quantised. An input gets a single scale, which
    would round most of a front end's powers to zero. Convolutions are slower in int8, and a head is small.
    """
    from onnxruntime.quantization import QuantType, quantize_dynamic  # It needs the optional package onnx.

    parts = nn.ModuleList(filter(None, [backbone.encoder, backbone.adapter]))
    matrices = [each.weight.detach().numpy().T for each in parts.modules() if isinstance(each, nn.Linear)]
    nodes = _products_with(matrices, path)
    if not nodes:
        raise UserError("--int8 1 quantises the encoder's nn.Linear layers, and it has none. Leave it out.")
    size = sum(file.stat().st_size for file in path.parent.iterdir()) - 3 * sum(m.size for m in matrices)
    with tempfile.TemporaryDirectory(dir=path.parent) as earlier, _without_advice():
        for file in [file for file in path.parent.iterdir() if file.is_file()]:
            file.rename(Path(earlier, file.name))
        quantize_dynamic(
            Path(earlier, path.name),
            path,
            op_types_to_quantize=["MatMul"],
            nodes_to_quantize=nodes,
            per_channel=True,
            reduce_range=True,  # With all 8 bits, sums overflow on an x86 without VNNI, and no word is right.
            weight_type=QuantType.QInt8,
            use_external_data_format=size > _LARGEST_FILE,
        )


def _products_with(matrices: list[np.ndarray], path: Path) -> list[str]:
    """Those nodes' names. The exporter renames a matrix that it transposes, so its values identify it."""
    import onnx

    graph = onnx.load(path).graph
    wanted = set(map(_fingerprint, matrices))
    found = {
        each.name for each in graph.initializer if _fingerprint(onnx.numpy_helper.to_array(each)) in wanted
    }
    return [node.name for node in graph.node if node.op_type == "MatMul" and node.input[1] in found]


def _fingerprint(array: np.ndarray) -> tuple[tuple[int, ...], bytes]:
    return array.shape, np.atleast_2d(array)[:1].tobytes()


@contextmanager
def _without_advice() -> Iterator[None]:
    """onnxruntime logs to the root logger, which would then get a handler and repeat all our messages."""
    handler = logging.NullHandler()
    logging.root.addHandler(handler)
    try:
        yield
    finally:
        logging.root.removeHandler(handler)
