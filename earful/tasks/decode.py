"""`earful decode`: transcribe a manifest, and score the result."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from earful.config.components import COMPONENTS
from earful.config.model import ModelSettings
from earful.data.cuts import CutTable, read_cuts
from earful.data.leaks import count_trained_on
from earful.data.manifest import count_rejected, name_parts
from earful.decoding.language_model import LanguageModel
from earful.decoding.lm_scorer import Weights
from earful.decoding.transcriber import Hypothesis, SearchConfig, Transcriber
from earful.decoding.tuning import Fold, choose_folds, tune
from earful.errors import UserError
from earful.evaluation.scoring_rule import ScoringRule
from earful.evaluation.wer import References, by_language, error_rates
from earful.experiment.folder import LAST
from earful.experiment.scores import SCORES, SCORES_VERSION, caveats, read_scores
from earful.inference import InferenceConfig
from earful.interop.sources import home_of
from earful.io import locks
from earful.io.identity import digest_of, file_digest
from earful.io.json_lines import fits
from earful.io.ownership import OwnFiles
from earful.migrations.ownership import is_decoding_result
from earful.settings import Settings, refuse_idle, setting, spell
from earful.tasks.average import WeightsConfig, read_weights
from earful.text.edits import aligned_errors, count_errors
from earful.text.rule import AS_WRITTEN
from earful.text.tsv import tab_separated

logger = logging.getLogger(__name__)

# Those that differ from their defaults are in the name of the results' folder.
_AFFECT_THE_RESULT = (
    "avg use_averaged_model beam_size lm lm_weight word_score unknown_score chunk_duration precision "
    "chunk_size left_context_frames"
)


HYPOTHESES, ERRORS = "hypotheses.txt", "errors.txt"
FILES = (HYPOTHESES, ERRORS, SCORES)


class Input(NamedTuple):
    """A file that the result depends on."""

    path: Path
    identity: str | None


@dataclass(frozen=True)
class DecodeConfig(Settings):
    """Data and results"""

    cuts: Path | None = setting(None, "the manifest to decode")
    tune_on: Path | None = setting(
        None,
        "a dev manifest, on which to choose those weights of --lm that are none; if its cuts are also "
        "scored, each half of the speakers gets the weights of the other",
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
    if config.tune_on and (not search.lm or len(search.fixed_weights) == len(Weights._fields)):
        refuse_idle("tune_on", "--lm, and one of its weights left out")
    cuts = read_cuts([config.cuts])
    references = References.of(cuts, config.cuts, "Use `earful transcribe` for such audio.")
    scored = references.cuts
    rule = ScoringRule.for_references(scored.texts)
    inputs = {"cuts": _input(config.cuts, scored, rule)}
    folds = []
    if config.tune_on:
        dev = References.of(read_cuts([config.tune_on]), config.tune_on, "Tune on other cuts.").cuts
        inputs["tune_on"] = _input(config.tune_on, dev, rule)
        folds = choose_folds(cuts, config.cuts, dev, config.tune_on)
    checkpoint, path = read_weights(weights)
    encoder = ModelSettings.of(checkpoint).choices.encoder
    if config.encoder not in (None, encoder):
        raise UserError(
            f"{path} has a {encoder}, not a {config.encoder}. Use `earful decode`, which takes either."
        )
    transcriber = Transcriber(checkpoint, path, search, inference)
    if search.lm:
        inputs["lm"] = Input(search.lm, file_digest(search.lm))

    method = _name_method(path, transcriber, weights, search, inference) + ("-tuned" if folds else "")
    with writing_results(config.out_dir or usual_folder(home_of(path) / "decode", method, inputs)) as files:
        tuned = [tune(transcriber, fold.tuned_on, rule) for fold in folds]
        found = {} if folds else _transcribe(cuts, transcriber)
        for fold, chosen in zip(folds, tuned, strict=True):
            transcriber.weights = chosen
            found |= _transcribe(fold.scored, transcriber)
        hypotheses = {id: each.text for id, each in found.items()}

        settings = describe_settings(config, weights, search)
        settings |= {"head": transcriber.head, "decoding_method": search.method}
        if chunks := transcriber.chunks:
            settings |= {"chunk_size": chunks.size, "left_context_frames": chunks.left}
        # Where the folds have different weights, only `tuning` has them.
        settings |= dict.fromkeys(Weights._fields) if len(set(tuned)) > 1 else transcriber.weights._asdict()
        pairs = _pairs(scored, hypotheses, rule)
        own_rule = transcriber.vocabulary.rule  # It gives validation's counts, which differ between models.
        own_counts = count_errors(_pairs(scored, hypotheses, own_rule).values())
        scores = {
            "format_version": SCORES_VERSION,
            "scoring_rule": rule.name,
            "update": checkpoint.get("progress", {}).get("updates"),
            **_score(pairs, scored, transcriber.lm, cuts.texts),
            "seconds": round(scored.seconds, 2),
            "left_out": references.count_left_out(),
            "rejected_entries": count_rejected(config.cuts),
            "cuts_trained_on": count_trained_on(path, config.cuts),
            "under_text_rule": {"name": own_rule.name, **own_counts},
            "without_lm": _score_without_lm(scored, found, rule) if search.lm else None,
            "tuning": [_describe_fold(fold, chosen) for fold, chosen in zip(folds, tuned, strict=True)],
            "settings": settings,
            **describe_inputs(inputs),
        }
        errors = {id: aligned_errors(*pair) for id, pair in pairs.items()}
        files.write({HYPOTHESES: _by_id(hypotheses), ERRORS: _by_id(errors), SCORES: scores})
    _log_scores(scores, transcriber, files.folder)


def _transcribe(cuts: CutTable, transcriber: Transcriber) -> dict[str, Hypothesis]:
    order = np.argsort(-cuts.samples, kind="stable").tolist()  # Similar lengths share a batch.
    texts = transcriber.transcribe(map(cuts.clip, order))
    progress = tqdm(texts, "Decoding", len(cuts), disable=None, leave=False)
    return dict(zip(cuts.ids[order], progress, strict=True))


def _pairs(
    cuts: CutTable, hypotheses: dict[str, str], rule: Callable[[str], str]
) -> dict[str, tuple[str, str]]:
    """Each cut's reference and hypothesis under the rule."""
    return {id: (rule(text), rule(hypotheses[id])) for id, text in zip(cuts.ids, cuts.texts, strict=True)}


def _score(
    pairs: dict[str, tuple[str, str]], cuts: CutTable, lm: LanguageModel | None, transcripts: Iterable[str]
) -> dict[str, Any]:
    """`transcripts` are all those of the manifest."""
    counts = {id: count_errors([pair]) for id, pair in pairs.items()}
    if lm:
        # Where words are few, other sentences may happen to have all the n-grams of one that was left out.
        in_doubt = not lm.was_built_without(transcripts)
        for id, text in zip(cuts.ids, cuts.texts, strict=True):
            counts[id]["references_seen_by_lm"] = int(in_doubt and lm.has_seen(text))

    def score(part: CutTable) -> dict[str, Any]:
        rates = error_rates(counts, part)
        return rates | {"unknown_share": lm.unknown_share(part.texts)} if lm else rates

    scores = score(cuts)
    if languages := by_language(counts, cuts):
        scores["languages"] = {name: score(part) for name, part in languages.items()}
    return scores


def _score_without_lm(cuts: CutTable, found: dict[str, Hypothesis], rule: ScoringRule) -> dict[str, Any]:
    pairs = _pairs(cuts, {id: each.without_lm for id, each in found.items()}, rule)
    return error_rates({id: count_errors([pair]) for id, pair in pairs.items()}, cuts)


def _by_id(texts: dict[str, str]) -> str:
    return "".join(tab_separated(id, text) + "\n" for id, text in sorted(texts.items()))


def _input(manifest: Path, cuts: CutTable, rule: ScoringRule) -> Input:
    if not any(map(rule, cuts.texts)):
        raise UserError(f"The transcripts in {manifest} have no words. Check them.")
    return Input(manifest, digest_of(chain([cuts.identity(), cuts.audio_identity()], cuts.texts)))


def _describe_fold(fold: Fold, weights: Weights) -> dict[str, float]:
    return {"cuts_scored": len(fold.scored), "cuts_to_tune_on": len(fold.tuned_on), **weights._asdict()}


def _log_scores(scores: dict[str, Any], transcriber: Transcriber, folder: Path) -> None:
    if transcriber.lm:
        logger.info("Greedy, without the language model: %s.", _describe(scores["without_lm"]))
        units = "characters" if transcriber.lm.of_characters else "words"
        logger.info(
            f"{scores['unknown_share']:.1%} of the references' {units} are unknown to the language model."
        )
    rule = transcriber.vocabulary.rule
    if rule.name == AS_WRITTEN or rule.keep:  # Its signs or its capitals may be letters.
        own = scores["under_text_rule"]
        logger.info(
            f"With the model's own signs and case: {own['errors']:,} errors in {own['words']:,} words."
        )
    for name, own in scores.get("languages", {}).items():
        logger.info("%s: %s.", name, _describe(own))
    logger.info("%s. The scoring rule is %s. See %s.", _describe(scores), scores["scoring_rule"], folder)


def _describe(scores: dict[str, Any]) -> str:
    counts = f"{scores['errors']:,} errors in {scores['words']:,} words"
    if scores["wer_interval"]:
        counts += "; 95% interval {:.2%} to {:.2%}".format(*scores["wer_interval"])
    cer = f"CER {scores['cer']:.2%}, and {scores['cer_without_spaces']:.2%} without spaces"
    return "; ".join([f"WER {scores['wer']:.2%} ({counts}), {cer}", *caveats(scores)])


def _name_method(checkpoint: Path, transcriber: Transcriber, *sections: Settings) -> str:
    """Two decodings that may give different results get different names."""
    parts = [transcriber.head, transcriber.search.method]
    if checkpoint.name != LAST:
        parts.append(checkpoint.stem)
    changed = {
        name: spell(getattr(section, name))
        for section in sections
        for name, default in section.defaults().items()
        if getattr(section, name) != default
    }
    parts += [f"{name}-{Path(changed[name]).name}" for name in _AFFECT_THE_RESULT.split() if name in changed]
    return "-".join(parts)


def describe_inputs(inputs: dict[str, Input]) -> dict[str, Any]:
    """For scores.json: a hash of what each holds, and one of where it lies."""
    return {
        "inputs": {name: each.identity for name, each in inputs.items()},
        "places": {name: _place(each.path) for name, each in inputs.items()},
    }


def describe_settings(*parts: Settings) -> dict[str, Any]:
    """People pass scores.json on, so of an absolute path it has only the name."""
    values = {name: value for part in parts for name, value in part.to_values().items()}
    paths = {name: getattr(part, name) for part in parts for name in part.rules() if part.kind(name) is Path}
    return values | {name: path.name for name, path in paths.items() if path and path.is_absolute()}


def _place(path: Path) -> str:
    return digest_of([str(path.resolve())])


def usual_folder(home: Path, method: str, inputs: dict[str, Input]) -> Path:
    """Named after the split. If other inputs have that folder, also after the corpus, or else their hash."""
    corpus, split = name_parts(inputs["cuts"].path)
    names = [f"{split}-{method}"]
    if corpus:
        names.append(f"{corpus}-{split}-{method}")
    names.append(f"{names[-1]}-{digest_of(each.identity for each in inputs.values())[:8]}")
    return next((home / name for name in names if _is_for(home / name, inputs)), home / names[-1])


def _is_for(folder: Path, inputs: dict[str, Input]) -> bool:
    """An input that was moved is the same, and so is one that was changed in its place."""
    scores = read_scores(folder / SCORES)
    if not scores or not fits(scores, inputs=dict, places=dict):
        return True
    for name, (path, identity) in inputs.items():
        if scores["inputs"].get(name) != identity and scores["places"].get(name) != _place(path):
            return False
    return True


@contextmanager
def writing_results(folder: Path) -> Iterator[OwnFiles]:
    files = OwnFiles(folder, "--out-dir", together=FILES, unlisted=is_decoding_result)
    files.check(FILES)
    with locks.exclusive(folder / ".decode.lock", "`earful decode`", "--out-dir"):
        yield files
