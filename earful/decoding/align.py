"""`earful align`: the times of given transcripts' words, and how well each transcript fits its audio."""

import logging
import math
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torchaudio.functional import forced_align
from tqdm import tqdm

from earful.config import Settings, setting
from earful.data.cuts import read_cuts
from earful.decoding.transcriber import SearchConfig, Transcriber
from earful.decoding.words import Word, as_ctm, words_of
from earful.disk.ownership import OwnFiles
from earful.errors import UserError, some_of
from earful.inference import InferenceConfig
from earful.interop.sources import home_of, locate, open_model
from earful.objectives.recognition.ctc import frames_needed
from earful.objectives.recognition.ctc_search import emissions_along
from earful.objectives.recognition.emission import tokens_of
from earful.text.cells import spreadsheet_row, tab_separated
from earful.text.vocabulary import BLANK, Vocabulary

logger = logging.getLogger(__name__)

_FILES = ("words.ctm", "fit.tsv")
_LARGEST_TRELLIS = 10**9  # Frames × tokens: about 20 minutes of speech, and 2 GB.


@dataclass(frozen=True)
class AlignConfig(Settings):
    """Aligning"""

    cuts: Path | None = setting(None, "the manifest whose transcripts are aligned")
    out_dir: Path | None = setting(None, f"for {' and '.join(_FILES)}; none: in align/ beside the model")


class _Aligned(NamedTuple):
    misfit: float  # Nats per token by which the transcript is less likely than what the model hears.
    words: list[Word]
    heard: str


def align(model: Path, config: AlignConfig, inference: InferenceConfig) -> None:
    if config.cuts is None:
        raise UserError("Name the manifest to align with --cuts.")
    cuts = read_cuts([config.cuts]).transcribed(
        f"in {config.cuts}", "Use `earful transcribe` for such audio."
    )
    transcriber = Transcriber(open_model(model), model, SearchConfig(head="ctc"), inference)
    folder = config.out_dir or home_of(locate(model)) / "align" / config.cuts.name.partition(".json")[0]
    (files := OwnFiles(folder, "--out-dir")).check(_FILES)
    vocabulary, order = transcriber.vocabulary, np.argsort(-cuts.samples, kind="stable").tolist()
    said = {id: vocabulary.rule(text) for id, text in zip(cuts.ids, cuts.texts, strict=True)}
    if strangers := [c for c in sorted(set(chain(*said.values())) - {" "}) if vocabulary.encode(c) is None]:
        logger.warning("The model lacks these characters, which are passed over: %s.", some_of(strangers, 30))
    stream = tqdm(
        transcriber.log_probabilities(map(cuts.clip, order)), "Aligning", len(cuts), disable=None, leave=False
    )
    found = {
        id: _align(scores, said[id], vocabulary) for id, scores in zip(cuts.ids[order], stream, strict=True)
    }
    ranked = sorted(found, key=lambda id: (found[id].misfit, id))
    if failed := [id for id in ranked if found[id].misfit == math.inf]:
        logger.warning(
            "These cuts have more text than fits their audio, or are too long: %s.", some_of(failed)
        )
    rows = [("id", "misfit", "transcript", "heard")]
    rows += [(id, f"{found[id].misfit:.3f}", said[id], found[id].heard) for id in ranked]
    ctm = "".join(as_ctm(id, found[id].words) for id in cuts.ids)
    files.write(dict(zip(_FILES, (ctm, "".join(spreadsheet_row(*row) + "\n" for row in rows)), strict=True)))
    worst = "".join(f"\n  {tab_separated(*row[:2])}" for row in rows[1:][-5:])
    logger.info(
        "Wrote %s and %s. The worst fits, the very worst last:%s", *(folder / name for name in _FILES), worst
    )


def _align(scores: Tensor, text: str, vocabulary: Vocabulary) -> _Aligned:
    best = scores.max(-1)
    heard = tokens_of(emissions_along(best.indices.numpy(), best.values.numpy()))
    spellings = [vocabulary.encode_known(word) for word in text.split()]
    tokens = list(chain(*spellings))
    if frames_needed(tokens) > len(scores) or len(tokens) * len(scores) > _LARGEST_TRELLIS:
        return _Aligned(math.inf, [], vocabulary.decode(heard))
    path, own = torch.full((len(scores),), BLANK), scores[:, BLANK]
    if tokens:
        (path,), (own,) = forced_align(scores[None].contiguous(), torch.tensor([tokens]), blank=BLANK)
    emissions, words = iter(emissions_along(path.numpy(), own.numpy())), []
    for word, spelling in zip(text.split(), spellings, strict=True):
        parts = words_of(islice(emissions, len(spelling)), vocabulary)
        words += [replace(parts[0], text=word)] if len(parts) == 1 else parts
    misfit = float((best.values - own).sum()) / max(len(tokens), len(heard), 1)
    return _Aligned(misfit, words, vocabulary.decode(heard))
