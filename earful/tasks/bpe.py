"""`earful bpe`: a sentencepiece model of the training transcripts."""

import io
import logging
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import sentencepiece

from earful.data.cuts import read_cuts
from earful.data.manifest import find_manifests
from earful.errors import UserError
from earful.io import atomic
from earful.io.identity import digest_of, file_digest
from earful.io.journal import Journal
from earful.io.ownership import OwnFiles
from earful.migrations.ownership import is_bpe_model
from earful.settings import setting
from earful.text.rule import TextConfig, TextRule, is_ignored
from earful.text.vocabulary import Vocabulary, earlier_bpe_model, with_rule

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class BpeConfig(TextConfig):
    """BPE"""

    manifest_dir: Path = setting(Path("data/manifests"), "folder of *_cuts_train* manifests")
    bpe_model: Path = setting(Path("data/bpe.model"), "the file to write")
    vocab_size: int = setting(500, "pieces, if the text has that many", at_least=4)


def train_bpe(config: BpeConfig) -> None:
    manifests = find_manifests(config.manifest_dir, "train")
    written = read_cuts(manifests).texts if manifests else list[str]()
    rule = config.choose_rule(lambda: TextRule.for_texts(written))
    texts = [rule(text) for text in written if not is_ignored(text)]
    if not any(texts):
        raise UserError(f"{config.manifest_dir} has no training transcripts. Prepare a corpus that has some.")
    if (needed := len(set("".join(texts)) | {" "}) + 1) > config.vocab_size:
        raise UserError(f"The characters alone need {needed} pieces. Raise --vocab-size.")
    path = config.bpe_model
    journal = f"{path.name}.inputs"
    files = OwnFiles(path.parent, "--bpe-model", together=(path.name, journal), unlisted=is_bpe_model)
    files.refuse_foreign([path.name, journal])
    inputs = digest_of([config.vocab_size, rule, *texts])
    if Journal(path.with_name(journal)).finished([inputs]) == {inputs: file_digest(path)}:
        logger.info("%s is up to date.", path)
        return
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=filter(None, texts),
        model_writer=model,
        model_type="bpe",
        vocab_size=config.vocab_size,
        hard_vocab_limit=False,
        character_coverage=1.0,
        normalization_rule_name="identity",
        max_sentence_length=2**20,
        bos_id=-1,
        eos_id=-1,
        minloglevel=2,
    )
    with files.replacing([path.name, journal]) as scratch:
        atomic.fill(scratch[path.name], with_rule(model.getvalue(), rule))
        digest = file_digest(scratch[path.name])
        Journal(scratch[journal]).finish(inputs, digest)
        if file_digest(path) not in (None, digest):
            _keep(path)
    logger.info("Wrote %s.", path)


def _keep(path: Path) -> None:
    with suppress(UserError):  # No run can use a damaged one.
        kept = earlier_bpe_model(path, Vocabulary.of_bpe_model(path).identity)
        kept.parent.mkdir(exist_ok=True)
        atomic.link(path, kept)
        logger.info("The model that was there is kept as %s, for runs that began with it.", kept)
