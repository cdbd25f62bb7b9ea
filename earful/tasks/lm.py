"""`earful lm`: an ARPA language model of text files or manifests."""

import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from earful.data.cuts import read_cuts
from earful.data.leaks import held_out_manifests
from earful.decoding.arpa import HIGHEST_ORDER, left_out_comment
from earful.decoding.language_model import SPACE
from earful.decoding.lm_text import Sentence, is_manifest, read_sentences
from earful.decoding.ngrams import END, START, UNKNOWN, Ngrams
from earful.errors import UserError, some_of
from earful.interop.sources import open_model
from earful.io.ownership import OwnFiles
from earful.settings import setting
from earful.text.files import TextReader
from earful.text.rule import TextConfig, TextRule, is_ignored, is_unspaced
from earful.text.survey import survey
from earful.text.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

_MOST_CHARACTERS = 200_000_000  # About 35 million words, or 10 GB of memory.
_SAMPLE_LINES = 1000  # They tell whether the text has spaces between its words.
_RUN_OF_WORDS, _RUN_OF_CHARACTERS = 8, 24  # So long a run is in two texts only if one quotes the other.
_LEAST_SHARE_OF_RUN = 0.5  # A shorter sentence among others, such as "Yes.", tells nothing.
_SENTENCE_END = re.compile(r"[.!?…؟।]\W*\s|[。！？]")  # noqa: RUF001
_LETTERS_ONLY = TextRule(within="")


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
    encoding: str | None = setting(None, "of text files without a byte order mark, as in cp1252; none: UTF-8")
    manifest_dir: Path | None = setting(
        None,
        "a folder of dev and test manifests, whose sentences are left out, as are those of any beside a "
        "manifest among the texts",
    )


def train_lm(sources: Sequence[Path], config: LmConfig) -> None:
    if config.out is None or config.out.suffix == ".gz":
        raise UserError("Name the ARPA file to write with --out, without .gz.")
    inherited = _rule_of_recogniser(config.checkpoint) if config.checkpoint else None
    held_out = _held_out_manifests(sources, config.manifest_dir)
    learnt = [source for source in sources if source.resolve() not in held_out]
    if not learnt:
        raise UserError(
            f"{some_of(sources)} is for dev or test, so a model must not learn it. Name the training "
            "manifests, or text files."
        )
    if all(map(is_manifest, learnt)):
        config.refuse(["encoding"], "a text file")
    texts: list[str] = []
    held_out_rows: list[str] = []
    for sentence in _sentences(learnt, TextReader(config.encoding or "utf-8")):
        if sentence.is_held_out:
            held_out_rows.append(sentence.text)
        else:
            texts.append(sentence.text)
    files = OwnFiles(config.out.parent, "--out")
    files.check([config.out.name])
    rule = config.choose_rule(lambda: TextRule.for_texts(texts), inherited)
    survey(texts, rule)
    transcripts = [list(read_cuts([manifest]).texts) for manifest in held_out]
    if held_out:
        names = some_of([manifest.name for manifest in held_out])
        texts = _without_held_out(texts, chain(*transcripts), names, rule)
    if held_out_rows:
        logger.info(f"Left out {len(held_out_rows):,} rows that are marked as dev or test.")
        texts = _without_held_out(texts, held_out_rows, "the dev and test rows", rule)
    texts = [text for text in map(rule, texts) if text]
    if not texts:
        raise UserError(f"There are no words in {', '.join(map(str, sources))}. Name a file with text.")
    unspaced = is_unspaced(" ".join(texts[:: len(texts) // _SAMPLE_LINES + 1]))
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
        file.writelines(f"{left_out_comment(each)}\n" for each in transcripts)
        file.writelines(model.arpa())
    logger.info(
        f"Wrote {config.out}: order {len(model.levels)}, {len(model.words) - 3:,} distinct {units} from "
        f"{len(texts):,} lines. Expect about {model.share_of_singletons:.1%} of new text to be unknown."
    )


def _rule_of_recogniser(model: Path) -> TextRule:
    stored = open_model(model, verify=False)["data"].get("vocabulary")
    if not stored:
        raise UserError(f"{model} is no recogniser. Name a fine-tuned one, or leave the flag out.")
    return Vocabulary.of_stored(stored).rule


def _held_out_manifests(sources: Sequence[Path], folder: Path | None) -> list[Path]:
    folders = {source.parent for source in sources if is_manifest(source)}
    if folder:
        if not held_out_manifests(folder):
            raise UserError(f"--manifest-dir {folder} has no dev or test manifest. Check the path.")
        folders.add(folder)
    return sorted({path.resolve() for each in folders for path in held_out_manifests(each)})


def _without_held_out(texts: list[str], held_out: Iterable[str], names: str, rule: TextRule) -> list[str]:
    """A line may also be a paragraph with such a sentence, or one sentence of a long transcript."""
    runs = {run for text in held_out for run in _runs(text, rule)}
    kept = [text for text in texts if runs.isdisjoint(_runs(text, rule))]
    if len(kept) < len(texts) and not any(map(rule, kept)):
        raise UserError(
            f"Every line is also in {names}, on which the model would be scored. Give other text."
        )
    logger.info(f"Left out {len(texts) - len(kept):,} lines that are also in {names}.")
    return kept


def _runs(text: str, rule: TextRule) -> Iterator[str]:
    """Its runs of words. A text that is shorter than a run is one, and so is such a sentence in it."""
    sentences = _SENTENCE_END.split(text)
    parts = [text, *sentences] if len(sentences) > 1 else [text]
    for place, part in enumerate(parts):
        units = _LETTERS_ONLY.letters(rule(part)).split()
        size = _RUN_OF_WORDS
        if is_unspaced(" ".join(units)):
            units = list("".join(units))
            size = _RUN_OF_CHARACTERS
        is_whole_text = place == 0
        if units and (is_whole_text or len(units) >= _LEAST_SHARE_OF_RUN * size):
            for start in range(max(1, len(units) - size + 1)):
                yield "".join(units[start : start + size])


def _sentences(sources: Sequence[Path], reader: TextReader) -> Iterator[Sentence]:
    size = 0
    for source in sources:
        before = size
        of_cuts = is_manifest(source)
        sentences = _transcripts(source) if of_cuts else read_sentences(source, reader)
        for sentence in sentences:
            size += len(sentence.text)
            if size > _MOST_CHARACTERS:
                raise UserError(
                    f"With {source} the text has more than {_MOST_CHARACTERS:,} characters. Build so large a "
                    "model with KenLM's lmplz, which works on disk."
                )
            if not is_ignored(sentence.text):
                yield sentence
        if size == before and not of_cuts:  # A corpus may be there for pretraining alone.
            raise UserError(f"There are no words in {source}. Name a file with text.")


def _transcripts(manifest: Path) -> Iterator[Sentence]:
    """Automatic ones would teach the language model a recogniser's errors."""
    cuts = read_cuts([manifest])
    if count := cuts.automatic.sum():
        logger.info(f"Left out {count:,} automatic transcripts of {manifest}.")
    return map(Sentence, cuts.texts[~cuts.automatic])
