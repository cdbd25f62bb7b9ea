"""Self-supervised speech pretraining. The public Python interface is `__all__`; see docs/python.md."""

from __future__ import annotations

import importlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

from earful.errors import UserError

if TYPE_CHECKING:
    from earful.api import SpeechModel, WeightedSum

__version__ = "0.1.0"
__all__ = ["SpeechModel", "UserError", "WeightedSum", "load"]


def load(
    checkpoint: str | Path, *, layerdrop: float = 0.0, mask_prob: float = 0.0, mask_length: int = 10
) -> SpeechModel:
    """Return a model's front end and encoder, on the CPU and in evaluation mode.

    `checkpoint` is one of Earful's, or whatever `earful import` takes. The keywords act in training mode.
    """
    return __getattr__("SpeechModel")(Path(checkpoint), layerdrop, mask_prob, mask_length).eval()


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'earful' has no attribute {name!r}")
    return getattr(importlib.import_module("earful.api"), name)  # `earful --help` must not wait for torch.
