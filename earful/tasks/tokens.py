"""Which vocabulary and text rule a fine-tuning run gets."""

import logging
from dataclasses import replace
from pathlib import Path

from earful.config.run import Run
from earful.data.cuts import CutTable
from earful.interop.sources import open_model
from earful.tasks.transcripts import alphabet, usual_rule
from earful.text.rule import WITHIN_WORDS
from earful.text.vocabulary import Vocabulary, earlier_bpe_model

logger = logging.getLogger(__name__)


def choose_vocabulary(run: Run, cuts: CutTable, begun: Vocabulary | None) -> Vocabulary:
    """`begun` is the vocabulary of a resumed run."""
    config = run.finetuning
    assert config
    base = begun
    if config.bpe_model:
        base = _of_bpe_model(config.bpe_model, begun)
    elif not begun and not config.new_head and (base := _of_recogniser(run.source)):
        base = replace(base, rule=replace(base.rule, within=WITHIN_WORDS))  # It can now learn those signs.
    fixed = base and (base.bpe_model or not begun)  # Tokens that were not made from these texts.
    rule = config.choose_rule(
        base.default_rule if base and fixed else lambda: usual_rule(cuts),
        base.rule if base else None,
    )
    if base is None:
        return Vocabulary.of_characters([alphabet(cuts, rule)], rule)
    vocabulary = replace(base, rule=rule)
    if not begun and not config.bpe_model:
        texts = map(rule, cuts.texts) if vocabulary.has_long_tokens else [alphabet(cuts, rule)]
        vocabulary = vocabulary.extended(texts)
        new = " ".join(vocabulary.tokens[len(base.tokens) :]) or "none"
        logger.info("The recogniser keeps its %d tokens. New ones: %s", len(base.tokens) - 1, new)
    return vocabulary


def _of_recogniser(source: Path | None) -> Vocabulary | None:
    if source is None:
        return None
    checkpoint = open_model(source, verify=False)
    has_head = not all(name.startswith("backbone.") for name in checkpoint["model"])
    return (
        Vocabulary.of_stored(stored)
        if has_head and (stored := checkpoint["data"].get("vocabulary"))
        else None
    )


def _of_bpe_model(path: Path, begun: Vocabulary | None) -> Vocabulary:
    vocabulary = Vocabulary.of_bpe_model(path)
    if begun and begun.identity == vocabulary.identity:
        return begun
    if begun and (kept := earlier_bpe_model(path, begun.identity)).is_file():
        logger.warning(
            f"{path} is a new model. This run goes on with the one that it began with, {kept}. To train with "
            "the new one, give another --exp-dir."
        )
        return begun
    return vocabulary
