"""`earful average`: averaged weights, as a checkpoint of their own."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from earful.decoding.weights import WeightsConfig, mean_of, read_weights
from earful.errors import UserError
from earful.experiment.checkpoint import read_checkpoint, write_checkpoint
from earful.experiment.portable import without_folders
from earful.settings import Settings, setting

logger = logging.getLogger(__name__)

_KEPT = ("settings", "data", "progress", "imported")  # The rest only serves to resume.


@dataclass(frozen=True)
class AverageConfig(Settings):
    """Averaging"""

    out: Path | None = setting(None, "the checkpoint to write; none: EXP_DIR/epoch-N-avg-K.pt")


def average(source: Sequence[Path] | WeightsConfig, config: AverageConfig) -> None:
    """`source` is the checkpoints, or the epochs of a run."""
    out = config.out
    if isinstance(source, WeightsConfig):
        first = (source.epoch or 0) - source.avg + 1
        what = f"epochs {first} to {source.epoch} of {without_folders(source.exp_dir or '')}"
        out = out or Path(source.exp_dir or "", f"epoch-{source.epoch}-avg-{source.avg}.pt")
    else:
        what = ", ".join(map(without_folders, source))
    if out is None:
        raise UserError("Name the checkpoint to write with --out.")
    if out.exists() and not _is_an_average(out):
        raise UserError(f"{out} exists, and is not an earlier average. Name another file with --out.")
    checkpoint = read_weights(source)[0] if isinstance(source, WeightsConfig) else mean_of(source)
    weights = {name: weight.float() for name, weight in checkpoint["model"].items()}
    out.parent.mkdir(parents=True, exist_ok=True)
    write_checkpoint(
        out,
        {key: checkpoint[key] for key in _KEPT if key in checkpoint} | {"model": weights, "averaged": what},
    )
    logger.info("Wrote %s, the average of %s.", out, what)


def _is_an_average(path: Path) -> bool:
    with suppress(UserError):
        return "averaged" in read_checkpoint(path, verify=False)
    return False
