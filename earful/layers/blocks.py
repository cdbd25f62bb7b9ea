"""The blocks that --compile 1 compiles.

A whole model would not do: LayerDrop and the Zipformer's regularisers decide on the host, anew for each
micro-batch. A block makes no such decision, and its one graph serves every layer and every length.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, wraps
from typing import ParamSpec, TypeVar

import torch

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
_compiling = False  # Not a context variable: autograd recomputes checkpointed blocks on its own threads.
_GRAPHS_PER_BLOCK = 64  # Types, layouts and sizes of 1 each need their own. torch's limit of 8 is too few.


@contextmanager
def compiled_blocks() -> Iterator[None]:
    global _compiling
    before, _compiling = _compiling, True
    try:
        yield
    finally:
        _compiling = before


def block(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    compiled = cache(lambda: torch.compile(function, dynamic=True, fullgraph=True))

    @wraps(function)
    def run(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        if not _compiling or torch.compiler.is_compiling():
            return function(*arguments, **options)
        config = torch.compiler.config  # Each thread has its own.
        config.recompile_limit = max(config.recompile_limit, _GRAPHS_PER_BLOCK)
        return compiled()(*arguments, **options)

    return run
