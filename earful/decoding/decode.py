"""`earful decode`: transcribe a manifest, and score the result."""

import logging
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from tqdm import tqdm

from earful import atomic
from earful.build.components import COMPONENTS, name_of
from earful.build.model import BackboneSettings
from earful.config import Settings, setting, spell
from earful.data.cuts import read_cuts
from earful.decoding.transcriber import SearchConfig, Transcriber
from earful.decoding.weights import WeightsConfig, read_weights
from earful.errors import UserError, some_of
from earful.experiment.folder import LAST
from earful.inference import InferenceConfig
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
    checkpoint, path = read_weights(weights)
    if config.encoder not in (None, encoder := name_of(BackboneSettings.of(checkpoint).encoder)):
        raise UserError(
            f"{path} has a {encoder}, not a {config.encoder}. Use `earful decode`, which takes either."
        )
    transcriber = Transcriber(checkpoint, path, search, inference)

    order = np.argsort(-cuts.samples, kind="stable").tolist()  # Like lengths share a batch.
    texts = tqdm(
        transcriber.transcribe(map(cuts.clip, order)), "Decoding", len(cuts), disable=None, leave=False
    )
    heard = dict(sorted(zip(cuts.ids[order], texts, strict=True)))
    pairs = {
        id: (normalise(text), normalise(heard[id]))
        for id, text in zip(cuts.ids, cuts.texts, strict=True)
        if text
    }
    counts = count_errors(pairs.values())
    if not counts["words"]:
        raise UserError(f"The transcripts in {config.cuts} have no words. Check them.")
    scores = {
        "wer": counts["errors"] / counts["words"],
        "cer": counts["character_errors"] / counts["characters"],
    }

    home = path.parent if path.is_file() else Path("exp", path.name)  # Not inside an imported model.
    folder = config.out_dir or home / "decode" / _folder_name(
        config.cuts, path, transcriber, weights, search, inference
    )
    folder.mkdir(parents=True, exist_ok=True)
    atomic.write_text(folder / "hypotheses.txt", "".join(f"{id}\t{text}\n" for id, text in heard.items()))
    atomic.write_text(
        folder / "errors.txt", "".join(f"{id}\t{aligned_errors(*pair)}\n" for id, pair in pairs.items())
    )
    settings = config.to_values() | weights.to_values() | search.to_values() | {"head": transcriber.head}
    atomic.write_json(
        folder / "scores.json", {**scores, **counts, "utterances": len(pairs), "settings": settings}
    )
    logger.info(
        f"WER {scores['wer']:.2%} ({counts['errors']:,} errors in {counts['words']:,} words), CER "
        f"{scores['cer']:.2%}. See {folder}."
    )


def _folder_name(manifest: Path, checkpoint: Path, transcriber: Transcriber, *asked: Settings) -> str:
    """Says whatever was asked for that affects the result, so that no result replaces another."""
    parts = [
        manifest.name.partition(".jsonl")[0].rpartition("_cuts_")[2],
        transcriber.head,
        transcriber.search.decoding_method,
    ]
    parts += [checkpoint.stem] * (checkpoint.name != LAST)
    typed = {name: spell(getattr(part, name)) for part in asked for name in part.typed}
    parts += [f"{name}-{Path(typed[name]).name}" for name in _AFFECT_THE_RESULT.split() if name in typed]
    return "-".join(parts)
