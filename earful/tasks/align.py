"""`earful align`: the times of given transcripts' words, and how well each transcript fits its audio."""

import logging
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from tqdm import tqdm

from earful.data.cuts import CutTable, read_cuts
from earful.decoding.forced_alignment import Aligned, align_text, is_numeral
from earful.decoding.transcriber import SearchConfig, Transcriber
from earful.decoding.words import as_ctm
from earful.errors import UserError, some_of
from earful.evaluation.scoring_rule import keeping_numbers
from earful.evaluation.wer import References
from earful.inference import InferenceConfig
from earful.interop.sources import home_of, locate, open_model
from earful.io.ownership import OwnFiles
from earful.settings import Settings, setting
from earful.tasks.new_manifest import identity_of
from earful.tasks.segment import segment_manifest
from earful.text.tsv import spreadsheet_row, tab_separated

logger = logging.getLogger(__name__)

_TIMES, _FIT = "words.ctm", "fit.tsv"
_COLUMNS = ("id", "misfit", "transcript", "heard")  # The last is the greedy hypothesis.


@dataclass(frozen=True)
class AlignConfig(Settings):
    """Aligning"""

    cuts: Path | None = setting(None, "the manifest whose transcripts are aligned")
    out_dir: Path | None = setting(None, "for the results; none: in align/ beside the model")
    segment: bool = setting(
        False,
        f"in place of {_TIMES} and {_FIT}, write a manifest with long cuts cut into clips with their words",
    )


def align(model: Path, config: AlignConfig, inference: InferenceConfig) -> None:
    if config.cuts is None:
        raise UserError("Name the manifest to align with --cuts.")
    cuts = read_cuts([config.cuts])
    if not config.segment:
        cuts = References.of(cuts, config.cuts, "Use `earful transcribe` for such audio.", scored=False).cuts
    checkpoint = open_model(model)
    transcriber = Transcriber(checkpoint, model, SearchConfig(head="ctc"), inference)
    folder = config.out_dir or home_of(locate(model)) / "align" / config.cuts.name.partition(".json")[0]
    if config.segment:
        segment_manifest(config.cuts, transcriber, (identity_of(checkpoint), inference.precision), folder)
        return
    files = OwnFiles(folder, "--out-dir")
    files.check([_TIMES, _FIT])
    rule = transcriber.vocabulary.rule
    texts = {id: keeping_numbers(rule, text) for id, text in zip(cuts.ids, cuts.texts, strict=True)}
    aligned = _align_cuts(cuts, texts, transcriber)

    ranked = sorted(aligned, key=lambda id: (aligned[id].misfit, id))
    if failed := [id for id in ranked if aligned[id].misfit == math.inf]:
        logger.warning(
            "The transcripts of these cuts do not fit their audio, and have no times: %s.", some_of(failed)
        )
    rows = [(id, f"{aligned[id].misfit:.3f}", texts[id], aligned[id].hypothesis) for id in ranked]
    table = "".join(spreadsheet_row(*row) + "\n" for row in [_COLUMNS, *rows])
    ctm = "".join(as_ctm(id, aligned[id].words) for id in cuts.ids)
    files.write({_TIMES: ctm, _FIT: table})
    worst = "".join(f"\n  {tab_separated(*row[:2])}" for row in rows[-5:])
    logger.info(f"Wrote {folder / _TIMES} and {folder / _FIT}. The worst fits, the very worst last:{worst}")


def _align_cuts(cuts: CutTable, texts: dict[str, str], transcriber: Transcriber) -> dict[str, Aligned]:
    vocabulary = transcriber.vocabulary
    words = (word for text in texts.values() for word in text.split() if not is_numeral(word))
    if unknown := vocabulary.unknown_characters(words):
        logger.warning("The model lacks these characters, which are passed over: %s.", some_of(unknown, 30))
    order = np.argsort(-cuts.samples, kind="stable").tolist()  # Similar lengths share a batch.
    all_scores = transcriber.log_probabilities(map(cuts.clip, order))
    progress = tqdm(all_scores, "Aligning", len(cuts), disable=None, leave=False)
    return {
        id: align_text(scores, texts[id], vocabulary, transcriber.frame_rate)
        for id, scores in zip(cuts.ids[order], progress, strict=True)
    }
