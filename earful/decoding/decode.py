"""`earful decode`: transcribe a manifest, and score the result."""

import logging
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np
from tqdm import tqdm

from earful.build.components import COMPONENTS
from earful.build.model import ModelSettings
from earful.config import Settings, setting, spell
from earful.data.cuts import CutTable, read_cuts
from earful.decoding.results import FILES, Input, usual_folder, writing_results
from earful.decoding.transcriber import SearchConfig, Transcriber
from earful.decoding.weights import WeightsConfig, read_weights
from earful.disk.identity import digest_of, file_digest
from earful.errors import UserError, some_of
from earful.experiment.folder import LAST
from earful.inference import InferenceConfig
from earful.text.cells import tab_separated
from earful.text.normalisation import normalise
from earful.text.scoring import aligned_errors, count_errors

logger = logging.getLogger(__name__)

_AFFECT_THE_RESULT = "avg use_averaged_model beam_size lm lm_weight word_score chunk_duration precision"


@dataclass(frozen=True)
class DecodeConfig(Settings):
    """Data and results"""

    cuts: Path | None = setting(None, "the manifest to decode")
    out_dir: Path | None = setting(None, "none: in decode/ beside the checkpoint, named after the flags")
    encoder: str | None = setting(
        None, "if given, what the checkpoint must have", choices=tuple(COMPONENTS["encoder"])
    )


def decode(
    config: DecodeConfig, weights: WeightsConfig, search: SearchConfig, inference: InferenceConfig
) -> None:
    if config.cuts is None:
        raise UserError("Name the manifest to decode with --cuts.")
    cuts = read_cuts([config.cuts])
    if (bare := cuts.texts.empty).all():
        raise UserError(
            f"{config.cuts} has no transcripts to score against. Use `earful transcribe` for such audio."
        )
    if bare.any():
        logger.warning("These cuts have no transcript, and are not scored: %s.", some_of(cuts.ids[bare]))
    references = {id: normalise(text) for id, text in zip(cuts.ids, cuts.texts, strict=True) if text}
    if not any(references.values()):
        raise UserError(f"The transcripts in {config.cuts} have no words. Check them.")
    checkpoint, path = read_weights(weights)
    if config.encoder not in (None, encoder := ModelSettings.of(checkpoint).choices.encoder):
        raise UserError(
            f"{path} has a {encoder}, not a {config.encoder}. Use `earful decode`, which takes either."
        )
    transcriber = Transcriber(checkpoint, path, search, inference)

    inputs = {
        "cuts": Input(config.cuts, digest_of(chain([cuts.identity(), cuts.audio_identity()], cuts.texts)))
    }
    if search.lm:
        inputs["lm"] = Input(search.lm, file_digest(search.lm))
    home = path.parent if path.is_file() else Path("exp", path.name)  # Not inside an imported model.
    method = _method(path, transcriber, weights, search, inference)
    settings = config.to_values() | weights.to_values() | search.to_values() | {"head": transcriber.head}
    with writing_results(config.out_dir or usual_folder(home / "decode", method, inputs)) as files:
        heard = _transcribe(cuts, transcriber)
        pairs = {id: (said, normalise(heard[id])) for id, said in references.items()}
        counts = count_errors(pairs.values())
        wer, cer = counts["errors"] / counts["words"], counts["character_errors"] / counts["characters"]
        scores = {"wer": wer, "cer": cer, **counts, "utterances": len(pairs), "settings": settings}
        scores["inputs"] = {name: each.identity for name, each in inputs.items()}
        errors = {id: aligned_errors(*pair) for id, pair in pairs.items()}
        tables = ["".join(tab_separated(*row) + "\n" for row in rows.items()) for rows in (heard, errors)]
        files.write(dict(zip(FILES, (*tables, scores), strict=True)))
    logger.info(
        f"WER {wer:.2%} ({counts['errors']:,} errors in {counts['words']:,} words), CER {cer:.2%}. See "
        f"{files.folder}."
    )


def _transcribe(cuts: CutTable, transcriber: Transcriber) -> dict[str, str]:
    order = np.argsort(-cuts.samples, kind="stable").tolist()  # Like lengths share a batch.
    texts = tqdm(
        transcriber.transcribe(map(cuts.clip, order)), "Decoding", len(cuts), disable=None, leave=False
    )
    return dict(sorted(zip(cuts.ids[order], texts, strict=True)))


def _method(checkpoint: Path, transcriber: Transcriber, *asked: Settings) -> str:
    """Says whatever was asked for that affects the result."""
    parts = [transcriber.head, transcriber.search.decoding_method]
    parts += [checkpoint.stem] * (checkpoint.name != LAST)
    typed = {name: spell(getattr(part, name)) for part in asked for name in part.typed}
    parts += [f"{name}-{Path(typed[name]).name}" for name in _AFFECT_THE_RESULT.split() if name in typed]
    return "-".join(parts)
