"""The frozen weights of a run, which are written once, in a file beside its checkpoints."""

from collections.abc import Mapping
from pathlib import Path

from torch import Tensor

from earful.errors import UserError
from earful.experiment.checkpoint import Checkpoint, read_checkpoint, weights_identity, write_checkpoint
from earful.layers.linear import merge_lora

PATTERN = "frozen-*.pt"


def frozen_file(folder: Path, identity: str) -> Path:
    return folder / PATTERN.replace("*", identity)


def write_frozen(folder: Path, weights: Mapping[str, Tensor]) -> str:
    """Returns their identity, by which the checkpoints refer to them."""
    identity = weights_identity(weight.cpu() for weight in weights.values())
    write_checkpoint(frozen_file(folder, identity), {"model": dict(weights), "settings": {}, "data": {}})
    return identity


def all_weights(checkpoint: Checkpoint, path: Path, verify: bool = True) -> dict[str, Tensor]:
    """Those of the checkpoint at `path`, with the frozen ones that it refers to."""
    identity = checkpoint.get("frozen")
    if not identity:
        return checkpoint["model"]
    file = frozen_file(path.resolve().parent, identity)
    if not file.exists():
        raise UserError(
            f"{path} holds only the weights that were trained. Copy the frozen ones, {file.name}, from the "
            "run's folder to lie beside it. `earful average CHECKPOINT --out FILE` joins both in one file."
        )
    return read_checkpoint(file, verify)["model"] | checkpoint["model"]


def as_plain_model(checkpoint: Checkpoint, path: Path, verify: bool = True) -> Checkpoint:
    """With all its weights, and with LoRA's updates merged into them."""
    plain = checkpoint.copy()
    plain["model"] = merge_lora(all_weights(checkpoint, path, verify))
    plain.pop("frozen", None)
    return plain
