"""Self-supervised speech pretraining. The public Python interface is `__all__`; see docs/."""

from __future__ import annotations

import importlib
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from earful.errors import UserError

if TYPE_CHECKING:
    from earful.api import SpeechModel, WeightedSum
    from earful.batch import FRAME_HOP, FRAME_WINDOW, Batch, Examples, Loss, Needs, Targets
    from earful.config.plugins import load_plugin, register_encoder, register_frontend, register_objective
    from earful.decoding.words import Transcription, Word
    from earful.layers.padding import gather_frames
    from earful.models.backbone import Backbone, Encoder, Frames, Frontend
    from earful.objective import LabelledConfig, Objective
    from earful.objectives.masked_prediction import MaskedPrediction, MaskedPredictionConfig
    from earful.progress import ForwardContext, Progress
    from earful.settings import Settings, setting

# onnxruntime would otherwise report its use to Microsoft. It reads this when it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

__version__ = "0.1.0"
__all__ = [
    "FRAME_HOP",
    "FRAME_WINDOW",
    "Backbone",
    "Batch",
    "Encoder",
    "Examples",
    "ForwardContext",
    "Frames",
    "Frontend",
    "LabelledConfig",
    "Loss",
    "MaskedPrediction",
    "MaskedPredictionConfig",
    "Needs",
    "Objective",
    "Progress",
    "Settings",
    "SpeechModel",
    "Targets",
    "Transcription",
    "UserError",
    "WeightedSum",
    "Word",
    "gather_frames",
    "load",
    "load_plugin",
    "register_encoder",
    "register_frontend",
    "register_objective",
    "setting",
]
# Where those are defined. They are imported on first use, as `earful --help` must not wait for torch.
_MODULES = (
    *("settings", "progress", "batch", "objective", "layers.padding", "models.backbone"),
    *("objectives.masked_prediction", "config.plugins", "api", "decoding.words"),
)


def load(
    checkpoint: str | Path, *, layerdrop: float = 0.0, mask_prob: float = 0.0, mask_length: int = 10
) -> SpeechModel:
    """Return a model, on the CPU and in evaluation mode.

    `checkpoint` is one of Earful's, or whatever `earful import` takes. The keywords act in training mode.
    """
    return __getattr__("SpeechModel")(Path(checkpoint), layerdrop, mask_prob, mask_length).eval()


def __getattr__(name: str) -> Any:
    for module in _MODULES if name in __all__ else ():
        if hasattr(imported := importlib.import_module(f"earful.{module}"), name):
            return getattr(imported, name)
    raise AttributeError(f"module 'earful' has no attribute {name!r}")
