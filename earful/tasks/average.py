"""`earful average`, and the choice of weights that it shares with `earful decode`, as in icefall."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from earful.config.model import ModelSettings
from earful.errors import UserError
from earful.experiment.checkpoint import Checkpoint, read_checkpoint, write_checkpoint
from earful.experiment.folder import LAST
from earful.experiment.portable import without_folders
from earful.experiment.status import refuse_bad_run
from earful.interop.sources import for_use, locate, open_model
from earful.io.ownership import OwnFiles
from earful.migrations.ownership import is_average
from earful.settings import Settings, setting

logger = logging.getLogger(__name__)


_WITH_EPOCH = ("--epoch", lambda settings: settings.epoch)


@dataclass(frozen=True)
class WeightsConfig(Settings):
    """The model"""

    checkpoint: Path | None = setting(None, "a fine-tuned checkpoint")
    exp_dir: Path | None = setting(None, "or a fine-tuning folder; without --epoch, its last.pt")
    epoch: int | None = setting(
        None, "the last epoch to average", at_least=1, needs=("--exp-dir", lambda settings: settings.exp_dir)
    )
    avg: int = setting(1, "the number of epochs to average", at_least=1, needs=_WITH_EPOCH)
    use_averaged_model: bool = setting(
        True, "1: the running average over those epochs; 0: the mean of their checkpoints", needs=_WITH_EPOCH
    )

    def check(self) -> None:
        if (self.checkpoint is None) == (self.exp_dir is None):
            raise UserError("Name the model with either --checkpoint or --exp-dir.")
        if self.epoch and self.avg > self.epoch:
            raise UserError(
                f"--avg {self.avg} reaches back before epoch 1. Lower it to at most {self.epoch}."
            )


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
    files = OwnFiles(out.parent, "--out", unlisted=is_average)
    files.check([out.name])
    checkpoint = read_weights(source)[0] if isinstance(source, WeightsConfig) else mean_of(source)
    weights = {name: weight.float() for name, weight in checkpoint["model"].items()}
    averaged: Checkpoint = {
        "model": weights,
        "settings": checkpoint["settings"],
        "data": checkpoint["data"],
        "averaged": what,
    }
    if "progress" in checkpoint:
        averaged["progress"] = checkpoint["progress"]
    if "imported" in checkpoint:
        averaged["imported"] = checkpoint["imported"]
    with files.replacing([out.name]) as scratch:
        write_checkpoint(scratch[out.name], averaged)
    logger.info("Wrote %s, the average of %s.", out, what)


def read_weights(config: WeightsConfig) -> tuple[Checkpoint, Path]:
    """Return a checkpoint whose `model` holds the chosen weights, and the file that it is based on."""
    if config.exp_dir is None or config.epoch is None:
        refuse_bad_run(config.checkpoint or Path(config.exp_dir or ""), strict=False)
        path = locate(config.checkpoint or Path(config.exp_dir or "", LAST))
        return open_model(path), path
    before, *averaged = (
        config.exp_dir / f"epoch-{n}.pt" for n in range(config.epoch - config.avg, config.epoch + 1)
    )
    if config.use_averaged_model:
        checkpoint = _running_average(before if config.epoch > config.avg else None, averaged[-1])
        if checkpoint:
            return checkpoint, averaged[-1]
        logger.warning(
            "The running average has no sample in these epochs, so their checkpoints are averaged."
        )
    return mean_of(averaged), averaged[-1]


def _running_average(start: Path | None, end: Path) -> Checkpoint | None:
    """Both hold a mean since the run began, so the mean between them follows by subtraction."""
    last = read_checkpoint(end)
    samples = last["model_avg_samples"]
    if not samples:
        return None
    sums = {name: mean.double() * samples for name, mean in last["model_avg"].items()}
    first = read_checkpoint(start) if start else None
    if first and first["model_avg_samples"]:
        samples -= first["model_avg_samples"]
        for name, mean in first["model_avg"].items():
            sums[name] -= mean.double() * first["model_avg_samples"]
    if samples <= 0:
        return None
    return for_use(last | {"model": {name: total / samples for name, total in sums.items()}}, end)


def mean_of(paths: Sequence[Path]) -> Checkpoint:
    """The last of the checkpoints, with the mean of all their weights."""

    def kind(checkpoint: Checkpoint) -> object:
        data = checkpoint["data"]
        outputs = [part.get("identity") for part in (data.get("vocabulary", {}), data.get("labels", {}))]
        return ModelSettings.of(checkpoint).architecture(), checkpoint["model"].keys(), outputs

    last = open_model(paths[-1])
    sums = {name: weight.to(torch.float64, copy=True) for name, weight in last["model"].items()}
    for path in paths[:-1]:
        other = open_model(path)
        if kind(other) != kind(last):
            raise UserError(
                f"{path} and {paths[-1]} differ in their architecture or tokens. Average those of one run."
            )
        for name, weight in other["model"].items():
            sums[name] += weight
    return last | {"model": {name: total / len(paths) for name, total in sums.items()}}
