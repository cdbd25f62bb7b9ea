"""Self-supervised speech pretraining. The public Python interface is `load` and `UserError`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from earful.errors import UserError

if TYPE_CHECKING:
    from earful.models.backbone import Backbone

__version__ = "0.1.0"
__all__ = ["UserError", "load"]


def load(checkpoint: str | Path) -> Backbone:
    """Return a checkpoint's front end and encoder, on the CPU and in evaluation mode."""
    from earful.build import load_backbone  # Deferred: `earful --help` must not wait for torch.

    return load_backbone(Path(checkpoint))
