"""`earful export`: write a model for another runtime, and compare the two before keeping it."""

import logging
import shutil
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import torch
from torch import Tensor

from earful.batch import FRAME_WINDOW
from earful.config.model import ModelSettings
from earful.errors import UserError
from earful.interop.exportable import Exportable, Runner
from earful.interop.hf_export import write_transformers
from earful.interop.hf_names import NORMALISATION_EPS
from earful.interop.onnx_export import write_onnx
from earful.interop.sources import open_model
from earful.io import atomic
from earful.io.ownership import OwnFiles
from earful.objectives.recognition.recogniser import RecogniserConfig
from earful.settings import Settings, setting

logger = logging.getLogger(__name__)

# format -> a function that writes a model to a path, and returns a way to run what it wrote
_WRITERS: dict[str, Callable[[Exportable, Path], Runner]] = {"hf": write_transformers, "onnx": write_onnx}
_TEST_BATCHES = ([4_321], [16_080, 9_000, 1_700], [113_000, 47_777])  # Samples per row.
_QUIET_BATCHES = ([16_080, 9_000],)
_TEST_LEVELS = (0.3, 1e-3, 3e-5)  # Deviations: loud, 50 dB lower, and one step of 16-bit audio.
_TOLERANCE = 1e-3


@dataclass(frozen=True)
class ExportConfig(Settings):
    """Export"""

    format: str | None = setting(
        None, "hf: a transformers folder; none: onnx if OUT ends in .onnx, else hf", choices=tuple(_WRITERS)
    )
    backbone_only: bool = setting(False, "leave out the head, so that the output is features")
    check_quiet_audio: bool = setting(
        True, "0 keeps an export that agrees with its source only on audio of the usual level"
    )


def export(source: Path, out: Path, config: ExportConfig) -> None:
    format = config.format or ("onnx" if out.suffix == ".onnx" else "hf")
    if out.exists() and not (format == "hf" and out.is_dir() and not any(out.iterdir())):
        raise UserError(f"{out} exists. Remove it, or name another place.")
    checkpoint = open_model(source)
    heads = ModelSettings.of(checkpoint).objective
    if isinstance(heads, RecogniserConfig) and heads.use_transducer and not config.backbone_only:
        if not heads.use_ctc:
            raise UserError(
                f"{source} has only a transducer head, which cannot be exported. Fine-tune with --use-ctc 1, "
                "or export its features with --backbone-only 1."
            )
        logger.warning("The transducer head is left out: the export uses the CTC head.")
    model = Exportable(checkpoint, source, config.backbone_only).eval()
    shortest = next(samples for samples in count(FRAME_WINDOW) if model.backbone.count_frames(samples) > 0)
    batches = ([shortest], *_TEST_BATCHES)
    out.parent.mkdir(parents=True, exist_ok=True)
    with atomic.naming(out), tempfile.TemporaryDirectory(prefix=".export-", dir=out.parent) as scratch:
        run = _WRITERS[format](model, Path(scratch, out.resolve().name))
        difference = _largest_difference(model, run, batches, _TEST_LEVELS[0])
        if not difference <= _TOLERANCE:
            raise UserError(
                f"The export's outputs differ from those of {source} by {difference:.2g} of their size, so "
                "it is discarded. Check that the checkpoint's weights are finite, and upgrade the exporter."
            )
        if config.check_quiet_audio:
            difference = max(difference, _check_quiet_audio(model, run, format))
        written = list(Path(scratch).iterdir())  # Very large ONNX weights get a file of their own.
        if format == "onnx":
            OwnFiles(out.parent, "OUT").refuse_foreign([path.name for path in written])
        for path in written:
            for part in list(path.iterdir()) if out.is_dir() else [path]:
                shutil.move(part, out if out.is_dir() else out.with_name(part.name))
    levels = f"{len(_TEST_LEVELS)} levels" if config.check_quiet_audio else "the usual level"
    lengths = sum(map(len, batches))
    logger.info(f"Wrote {out}. At {lengths} lengths and {levels} it is off by {difference:.1g} at most.")


def _check_quiet_audio(model: Exportable, run: Runner, format: str) -> float:
    difference = max(_largest_difference(model, run, _QUIET_BATCHES, level) for level in _TEST_LEVELS[1:])
    if difference <= _TOLERANCE:
        return difference
    common = model.settings.backbone.common
    cause = ""
    if format == "hf" and common.do_normalize and common.normalize_eps != NORMALISATION_EPS:
        cause = (
            f" The model has --normalize-eps {common.normalize_eps:g}, and transformers only "
            f"{NORMALISATION_EPS:g}. --format onnx keeps it."
        )
    raise UserError(
        f"On quiet audio the export's outputs differ from the source's by {difference:.2g} of their size, so "
        f"it is discarded.{cause} If your audio is never quiet, give --check-quiet-audio 0."
    )


@torch.no_grad()
def _largest_difference(model: Exportable, run: Runner, batches: Sequence[list[int]], level: float) -> float:
    """Relative to the size of each row's output, which the source computes for that row alone."""
    generator = torch.Generator().manual_seed(0)
    differences = []
    for lengths in batches:
        rows = [level * torch.randn(samples, generator=generator) for samples in lengths]
        for row, theirs in zip(rows, run(rows), strict=True):
            ours: Tensor = model(row[None], torch.tensor([len(row)]))[0][0]
            if ours.shape != theirs.shape:
                return torch.inf
            differences.append((ours - theirs).norm() / ours.norm())
    return torch.stack(differences).max().item()
