"""`earful export`: write a model for another runtime, and compare the two before keeping it."""

import logging
import shutil
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import torch

from earful.batch import FRAME_WINDOW
from earful.config.model import ModelSettings
from earful.errors import UserError
from earful.interop.exportable import Exportable, Runner
from earful.interop.hf_export import write_transformers
from earful.interop.hf_names import NORMALISATION_EPS
from earful.interop.int8 import quantise
from earful.interop.onnx_export import open_onnx, token_table, write_onnx
from earful.interop.onnx_stream import open_stream, write_stream
from earful.interop.sherpa import open_sherpa, write_sherpa
from earful.interop.sources import open_model
from earful.io import atomic
from earful.io.ownership import OwnFiles
from earful.models.chunks import StreamConfig
from earful.models.streaming import chunks_for
from earful.objectives.recognition.recogniser import RecogniserConfig
from earful.settings import refuse_idle, setting
from earful.tasks.export_trial import Trial, Version

logger = logging.getLogger(__name__)

# format -> a function that writes a model to a path, and returns a way to run what it wrote
_WRITERS: dict[str, Callable[[Exportable, Path], Runner]] = {
    "hf": write_transformers,
    "onnx": write_onnx,
    "sherpa-onnx": write_sherpa,
}
# The formats that are one ONNX graph -> a function that returns a way to run such a file
_GRAPH_READERS = {"onnx": open_onnx, "sherpa-onnx": open_sherpa}
_TOKENS = "tokens.txt"
_TEST_BATCHES = ([4_321], [16_080, 9_000, 1_700], [113_000, 47_777])  # Samples per row.
_QUIET_BATCHES = ([16_080, 9_000],)
_TEST_LEVELS = (0.3, 1e-3, 3e-5)  # Deviations: loud, 50 dB lower, and one step of 16-bit audio.
_TOLERANCE = 1e-3


@dataclass(frozen=True)
class ExportConfig(StreamConfig):
    """Export"""

    format: str | None = setting(
        None, "hf: a transformers folder; none: onnx if OUT ends in .onnx, else hf", choices=tuple(_WRITERS)
    )
    backbone_only: bool = setting(False, "leave out the head, so that the output is features")
    int8: bool = setting(False, "store the encoder's matrices in 8 bits, for a CPU; not for --format hf")
    cuts: Path | None = setting(
        None, "a manifest on which to compare WER, size and speed; an export that is clearly worse is refused"
    )
    check_quiet_audio: bool = setting(
        True, "0 keeps an export that agrees with its source only on audio of the usual level"
    )


def export(source: Path, out: Path, config: ExportConfig) -> None:
    format = config.format or ("onnx" if out.suffix == ".onnx" else "hf")
    if config.int8 and format not in _GRAPH_READERS:
        refuse_idle("int8", "--format onnx or sherpa-onnx")
    if format not in _GRAPH_READERS:
        config.refuse(StreamConfig.rules(), "--format onnx or sherpa-onnx")
    if out.exists() and not (format == "hf" and out.is_dir() and not any(out.iterdir())):
        raise UserError(f"{out} exists. Remove it, or name another place.")
    model = _load(source, format, config.backbone_only)
    write, reopen = _WRITERS[format], _GRAPH_READERS.get(format)
    # sherpa-onnx has a causal model's features only in its streaming type.
    if config.streams or (format == "sherpa-onnx" and model.settings.to_values().get("causal")):
        model.chunks = chunks_for(model.backbone, config)
        write = write_stream if format == "onnx" else write
        reopen = open_stream
    trial = Trial.on_cuts(config.cuts, model.vocabulary) if config.cuts else None
    out.parent.mkdir(parents=True, exist_ok=True)
    with atomic.naming(out), tempfile.TemporaryDirectory(prefix=".export-", dir=out.parent) as scratch:
        path = Path(scratch, out.resolve().name)
        run = write(model, path)
        agreement = _check_agreement(model, run, format, config.check_quiet_audio)
        if config.int8 and reopen:
            del run  # It holds a copy of the weights.
            quantise(path, model.backbone)
            run = reopen(model, path)
            trial = trial or Trial.on_sample()
        if trial:
            weights = sum(weight.nbytes for weight in model.state_dict().values())
            written = sum(file.stat().st_size for file in Path(scratch).rglob("*"))
            name = "int8" if config.int8 else "fp32"
            trial.compare(Version("torch fp32", model.run, weights), Version(f"export {name}", run, written))
        if model.vocabulary and format in _GRAPH_READERS:
            _add_tokens(token_table(model.vocabulary), Path(scratch), out)
        _move(Path(scratch), out)
    logger.info(f"Wrote {out}. {'Before quantising, at' if config.int8 else 'At'} {agreement}.")
    if config.int8 and model.vocabulary and not config.cuts:
        logger.warning("What int8 costs in word errors is not known. To measure it, export with --cuts.")


def _load(source: Path, format: str, backbone_only: bool) -> Exportable:
    checkpoint = open_model(source)
    heads = ModelSettings.of(checkpoint).objective
    if isinstance(heads, RecogniserConfig) and heads.use_transducer and not backbone_only:
        if not heads.use_ctc:
            raise UserError(
                f"{source} has only a transducer head, which cannot be exported. Fine-tune with --use-ctc 1, "
                "or export its features with --backbone-only 1."
            )
        logger.warning("The transducer head is left out: the export uses the CTC head.")
    return Exportable(checkpoint, source, backbone_only, silent_as_blank=format == "sherpa-onnx").eval()


def _add_tokens(table: str, scratch: Path, out: Path) -> None:
    """Exports with the same tokens share their file. Another export's stays as it is."""
    for name in (_TOKENS, f"{out.stem}.{_TOKENS}"):
        place = out.with_name(name)
        if not place.exists():
            atomic.fill(scratch / name, table)
        elif not place.is_file() or place.read_bytes() != table.encode():
            continue
        if name != _TOKENS:
            logger.warning("The tokens are in %s, because the %s beside it has others.", place, _TOKENS)
        return
    raise UserError(f"{place} exists, and has other tokens. Remove it, or name another place.")


def _move(scratch: Path, out: Path) -> None:
    """The model comes last, so that it is never without its tokens, or its file of very large weights."""
    written = sorted(scratch.iterdir(), key=lambda path: path.name == out.name)
    if out.is_dir():
        for part in list(written[0].iterdir()):
            shutil.move(part, out)
        return
    OwnFiles(out.parent, "OUT").refuse_foreign([path.name for path in written])
    for path in written:
        shutil.move(path, out.with_name(path.name))


def _check_agreement(model: Exportable, run: Runner, format: str, on_quiet_audio: bool) -> str:
    """Returns a clause that says how well they agree."""
    shortest = next(samples for samples in count(FRAME_WINDOW) if model.backbone.count_frames(samples) > 0)
    batches = ([shortest], *_TEST_BATCHES)
    difference = _largest_difference(model, run, batches, _TEST_LEVELS[0])
    if not difference <= _TOLERANCE:
        raise UserError(
            f"The export's outputs differ from those of {model.source} by {difference:.2g} of their size, so "
            "it is discarded. Check that the checkpoint's weights are finite, and upgrade the exporter."
        )
    if on_quiet_audio:
        difference = max(difference, _check_quiet_audio(model, run, format))
    levels = f"{len(_TEST_LEVELS)} levels" if on_quiet_audio else "the usual level"
    return f"{sum(map(len, batches))} lengths and {levels} it is off by {difference:.1g} at most"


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
        for ours, theirs in zip(model.run(rows), run(rows), strict=True):
            if ours.shape != theirs.shape:
                return torch.inf
            differences.append((ours - theirs).norm() / ours.norm())
    return torch.stack(differences).max().item()
