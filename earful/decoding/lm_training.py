"""`earful lm`: an ARPA language model of text files or manifests."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from earful.config import setting
from earful.data.cuts import read_cuts
from earful.decoding.language_model import HIGHEST_ORDER, SPACE
from earful.disk.ownership import OwnFiles
from earful.errors import UserError
from earful.interop.sources import open_model
from earful.text.files import TextReader
from earful.text.ngrams import END, START, UNKNOWN, Ngrams
from earful.text.rule import TextConfig, TextRule
from earful.text.spacing import is_unspaced
from earful.text.survey import survey
from earful.text.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

_MOST_CHARACTERS = 200_000_000  # About 35 million words, or 10 GB of memory.
_PROBES = 1000


@dataclass(frozen=True)
class LmConfig(TextConfig):
    """The language model"""

    out: Path | None = setting(None, "the ARPA file to write")
    order: int | None = setting(
        None, f"none: 3 for words, {HIGHEST_ORDER} for characters", at_least=2, at_most=HIGHEST_ORDER
    )
    units: str | None = setting(
        None, "none: characters if the text has no spaces between its words", choices=("words", "characters")
    )
    checkpoint: Path | None = setting(None, "the recogniser that it is for, whose text rule it then takes")


def train_lm(sources: Sequence[Path], config: LmConfig) -> None:
    if config.out is None or config.out.suffix == ".gz":
        raise UserError("Name the ARPA file to write with --out, without .gz.")
    inherited = None
    if config.checkpoint:
        if not (stored := open_model(config.checkpoint, verify=False)["data"].get("vocabulary")):
            raise UserError(
                f"{config.checkpoint} is no recogniser. Name a fine-tuned one, or leave the flag out."
            )
        inherited = Vocabulary.of_stored(stored).rule
    texts = list(_texts(sources))
    (files := OwnFiles(config.out.parent, "--out")).check([config.out.name])
    rule = config.choose_rule(lambda: TextRule.for_texts(texts), inherited)
    survey(texts, rule)
    if not (texts := [text for text in map(rule, texts) if text]):
        raise UserError(f"There are no words in {', '.join(map(str, sources))}. Name a file with text.")
    unspaced = is_unspaced(" ".join(texts[:: len(texts) // _PROBES + 1]))
    units = config.units or ("characters" if unspaced else "words")
    if units == "words":
        sentences = ([word for word in text.split() if word not in (UNKNOWN, START, END)] for text in texts)
    else:
        sentences = ([SPACE if character == " " else character for character in text] for text in texts)
    model = Ngrams.estimate(sentences, config.order or (3 if units == "words" else HIGHEST_ORDER))
    with (
        files.replacing([config.out.name]) as scratch,
        scratch[config.out.name].open("w", encoding="utf-8") as file,
    ):
        file.writelines(model.arpa())
    logger.info(
        f"Wrote {config.out}: order {len(model.levels)}, {len(model.words) - 3:,} distinct {units} from "
        f"{len(texts):,} lines. Expect about {model.share_of_singletons:.1%} of new text to be unknown."
    )


def _texts(sources: Sequence[Path]) -> Iterator[str]:
    reader, size = TextReader(), 0
    for source in sources:
        kind = Path(source.name.lower().removesuffix(".gz")).suffix
        if kind in (".csv", ".tsv"):
            raise UserError(
                f"{source} is a table. Give plain text, or the manifest that `earful prepare` makes of it."
            )
        is_manifest = kind in (".jsonl", ".json")
        for text in read_cuts([source]).texts if is_manifest else (line for _, line in reader.lines(source)):
            if (size := size + len(text)) > _MOST_CHARACTERS:
                raise UserError(
                    f"With {source} the text has more than {_MOST_CHARACTERS:,} characters. Build so large a "
                    "model with KenLM's lmplz, which works on disk."
                )
            yield text
