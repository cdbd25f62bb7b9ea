"""`earful align`: the times of given transcripts' words, and how well each transcript fits its audio."""

import logging
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from tqdm import tqdm

from earful.data.cuts import read_cuts
from earful.decoding.forced_alignment import align_text, is_numeral
from earful.decoding.transcriber import SearchConfig, Transcriber
from earful.decoding.words import as_ctm
from earful.errors import UserError, some_of
from earful.evaluation.scoring_rule import keeping_numbers
from earful.evaluation.wer import References
from earful.inference import InferenceConfig
from earful.interop.sources import home_of, locate, open_model
from earful.io.ownership import OwnFiles
from earful.settings import Settings, setting
from earful.text.cells import spreadsheet_row, tab_separated

logger = logging.getLogger(__name__)

_FILES = ("words.ctm", "fit.tsv")


@dataclass(frozen=True)
class AlignConfig(Settings):
    """Aligning"""

    cuts: Path | None = setting(None, "the manifest whose transcripts are aligned")
    out_dir: Path | None = setting(None, f"for {' and '.join(_FILES)}; none: in align/ beside the model")


def align(model: Path, config: AlignConfig, inference: InferenceConfig) -> None:
    if config.cuts is None:
        raise UserError("Name the manifest to align with --cuts.")
    cuts = References.of(
        read_cuts([config.cuts]), config.cuts, "Use `earful transcribe` for such audio."
    ).cuts
    transcriber = Transcriber(open_model(model), model, SearchConfig(head="ctc"), inference)
    folder = config.out_dir or home_of(locate(model)) / "align" / config.cuts.name.partition(".json")[0]
    (files := OwnFiles(folder, "--out-dir")).check(_FILES)
    vocabulary, order = transcriber.vocabulary, np.argsort(-cuts.samples, kind="stable").tolist()
    said = {id: keeping_numbers(vocabulary.rule, text) for id, text in zip(cuts.ids, cuts.texts, strict=True)}
    words = (word for text in said.values() for word in text.split() if not is_numeral(word))
    if strangers := vocabulary.strangers(words):
        logger.warning("The model lacks these characters, which are passed over: %s.", some_of(strangers, 30))
    stream = tqdm(
        transcriber.log_probabilities(map(cuts.clip, order)), "Aligning", len(cuts), disable=None, leave=False
    )
    found = {
        id: align_text(scores, said[id], vocabulary)
        for id, scores in zip(cuts.ids[order], stream, strict=True)
    }
    ranked = sorted(found, key=lambda id: (found[id].misfit, id))
    if failed := [id for id in ranked if found[id].misfit == math.inf]:
        logger.warning(
            "The transcripts of these cuts do not fit their audio, and have no times: %s.", some_of(failed)
        )
    rows = [("id", "misfit", "transcript", "heard")]
    rows += [(id, f"{found[id].misfit:.3f}", said[id], found[id].heard) for id in ranked]
    ctm = "".join(as_ctm(id, found[id].words) for id in cuts.ids)
    files.write(dict(zip(_FILES, (ctm, "".join(spreadsheet_row(*row) + "\n" for row in rows)), strict=True)))
    worst = "".join(f"\n  {tab_separated(*row[:2])}" for row in rows[1:][-5:])
    logger.info(
        "Wrote %s and %s. The worst fits, the very worst last:%s", *(folder / name for name in _FILES), worst
    )
