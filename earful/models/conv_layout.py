"""The (channels, kernel, stride) list of the waveform convolutions."""

import ast
from typing import Any

ConvLayout = tuple[tuple[int, int, int], ...]
_MAX_LAYERS = 64


def standard_layout(channels: int) -> ConvLayout:
    """The kernels and strides of wav2vec 2.0."""
    return ((channels, 10, 5), *[(channels, 3, 2)] * 4, *[(channels, 2, 2)] * 2)


def count_frames(layout: ConvLayout, samples: Any) -> Any:
    """Takes an int or a tensor. Too few samples give a count below 1."""
    for _, kernel, stride in layout:
        samples = (samples - kernel) // stride + 1
    return samples


def parse_layout(text: str) -> ConvLayout:
    """Read fairseq's notation, such as `[(512,10,5)] + [(512,3,2)] * 4`, without evaluating it."""
    try:
        layers = _expand(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, ValueError, TypeError, RecursionError):
        layers = []
    if not layers or not all(
        isinstance(layer, tuple) and len(layer) == 3 and all(type(n) is int and n > 0 for n in layer)
        for layer in layers
    ):
        raise ValueError(
            "expected (channels, kernel, stride) triples, as in '[(512,10,5)] + [(512,3,2)] * 4'"
        )
    return tuple(layers)


def _expand(node: ast.expr) -> list[Any]:
    match node:
        case ast.BinOp(left, ast.Add(), right):
            return _expand(left) + _expand(right)
        case ast.BinOp(left, ast.Mult(), ast.Constant(int(times))):
            layers = _expand(left)
            if len(layers) * times > _MAX_LAYERS:
                raise ValueError("too many layers")
            return layers * times
    return list(ast.literal_eval(node))
