"""`earful decode`: transcribe a manifest, and score the result."""

import logging
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from earful.build.components import COMPONENTS
from earful.build.model import ModelSettings
from earful.config import Settings, setting, spell
from earful.data.balance import Groups
from earful.data.cuts import CutTable, read_cuts
from earful.decoding.guide import Weights
from earful.decoding.language_model import LanguageModel
from earful.decoding.results import FILES, Input, usual_folder, writing_results
from earful.decoding.transcriber import SearchConfig, Transcriber
from earful.decoding.tuning import tune
from earful.decoding.weights import WeightsConfig, read_weights
from earful.disk.identity import digest_of, file_digest
from earful.errors import UserError
from earful.experiment.folder import LAST
from earful.inference import InferenceConfig
from earful.interop.sources import home_of
from earful.text.cells import tab_separated
from earful.text.scoring import aligned_errors, bootstrap_interval, count_errors

logger = logging.getLogger(__name__)

_AFFECT_THE_RESULT = (
    "avg use_averaged_model beam_size lm lm_weight word_score unknown_score chunk_duration precision"
)


@dataclass(frozen=True)
class DecodeConfig(Settings):
    """Data and results"""

    cuts: Path | None = setting(None, "the manifest to decode")
    tune_on: Path | None = setting(
        None, "a dev manifest, on which to choose those weights of --lm that are not given"
    )
    out_dir: Path | None = setting(None, "none: in decode/ beside the checkpoint, named after the flags")
    encoder: str | None = setting(
        None, "if given, what the checkpoint must have", choices=tuple(COMPONENTS["encoder"])
    )


def decode(
    config: DecodeConfig, weights: WeightsConfig, search: SearchConfig, inference: InferenceConfig
) -> None:
    if config.cuts is None:
        raise UserError("Name the manifest to decode with --cuts.")
    if config.tune_on and (not search.lm or search.typed >= set(Weights._fields)):
        config.refuse(["tune_on"], "--lm, and one of its weights left out")
    cuts = read_cuts([config.cuts])
    scored = cuts.transcribed(f"in {config.cuts}", "Use `earful transcribe` for such audio.")
    dev = None
    if config.tune_on:
        dev = read_cuts([config.tune_on]).transcribed(f"in {config.tune_on}", "Tune on other cuts.")
        if np.isin(dev.numbers("id_key"), cuts.numbers("id_key")).any():
            logger.warning("The weights are tuned on cuts that are also scored, which flatters the result.")
    checkpoint, path = read_weights(weights)
    if config.encoder not in (None, encoder := ModelSettings.of(checkpoint).choices.encoder):
        raise UserError(
            f"{path} has a {encoder}, not a {config.encoder}. Use `earful decode`, which takes either."
        )
    transcriber = Transcriber(checkpoint, path, search, inference)

    rule = transcriber.vocabulary.rule
    inputs = {}
    for name, manifest, table in (("cuts", config.cuts, scored), ("tune_on", config.tune_on, dev)):
        if manifest and table:
            if not any(map(rule, table.texts)):
                raise UserError(f"The transcripts in {manifest} have no words. Check them.")
            inputs[name] = Input(
                manifest, digest_of(chain([table.identity(), table.audio_identity()], table.texts))
            )
    if search.lm:
        inputs["lm"] = Input(search.lm, file_digest(search.lm))
    method = _method(path, transcriber, weights, search, inference) + "-tuned" * bool(dev)
    with writing_results(config.out_dir or usual_folder(home_of(path) / "decode", method, inputs)) as files:
        if dev:
            transcriber.weights = tune(transcriber, dev)
        heard = _transcribe(cuts, transcriber)
        pairs = {id: (rule(text), rule(heard[id])) for id, text in zip(scored.ids, scored.texts, strict=True)}
        scores = _scores(list(pairs.values()), transcriber.lm)
        if len(groups := Groups.of(scored, "language")) > 1:
            scores["languages"] = {
                name: _scores([pairs[id] for id in scored.ids[rows]], None)
                for name, rows in zip(groups.names, groups.rows(), strict=True)
                if any(pairs[id][0] for id in scored.ids[rows])
            }
        settings = (
            config.to_values() | weights.to_values() | search.to_values() | transcriber.weights._asdict()
        )
        identities = {name: each.identity for name, each in inputs.items()}
        scores |= {"settings": settings | {"head": transcriber.head}, "inputs": identities}
        errors = {id: aligned_errors(*pair) for id, pair in pairs.items()}
        tables = ["".join(tab_separated(*row) + "\n" for row in rows.items()) for rows in (heard, errors)]
        files.write(dict(zip(FILES, (*tables, scores), strict=True)))
    for name, own in scores.get("languages", {}).items():
        logger.info("%s: %s.", name, _describe(own))
    logger.info("%s. See %s.", _describe(scores), files.folder)


def _describe(scores: dict[str, Any]) -> str:
    margin = "; 95% interval {:.2%} to {:.2%}".format(*bounds) if (bounds := scores["wer_interval"]) else ""
    return (
        f"WER {scores['wer']:.2%} ({scores['errors']:,} errors in {scores['words']:,} words{margin}), "
        f"CER {scores['cer']:.2%}, and {scores['cer_without_spaces']:.2%} without spaces"
    )


def _scores(pairs: list[tuple[str, str]], lm: LanguageModel | None) -> dict[str, Any]:
    each = [count_errors([pair]) for pair in pairs]
    counts = {name: sum(one[name] for one in each) for name in each[0]}
    scores = {
        "wer": counts["errors"] / counts["words"],
        "wer_interval": bootstrap_interval(*([one[name] for one in each] for name in ("errors", "words"))),
        "cer": counts["character_errors"] / counts["characters"],
        "cer_without_spaces": counts["letter_errors"] / counts["letters"],
        **counts,
        "utterances": len(pairs),
    }
    if lm:
        scores["unknown_share"] = share = lm.unknown_share(said for said, _ in pairs)
        units = "characters" if lm.of_characters else "words"
        logger.info(f"{share:.1%} of the references' {units} are unknown to the language model.")
    return scores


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
