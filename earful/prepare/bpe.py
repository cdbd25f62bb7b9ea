"""`earful bpe`: a sentencepiece model of the training transcripts."""

import hashlib
import io
import logging
from dataclasses import dataclass
from pathlib import Path

import sentencepiece

from earful import atomic
from earful.config import Settings, setting
from earful.data.cuts import read_cuts
from earful.data.manifest import find_manifests
from earful.errors import UserError
from earful.text.normalisation import normalise

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class BpeConfig(Settings):
    """BPE"""

    manifest_dir: Path = setting(Path("data/manifests"), "folder of *_cuts_train* manifests")
    bpe_model: Path = setting(Path("data/bpe.model"), "the file to write")
    vocab_size: int = setting(500, "pieces, if the text has that many", at_least=4)


def train_bpe(config: BpeConfig) -> None:
    manifests = find_manifests(config.manifest_dir, "train")
    texts = [normalise(text) for text in read_cuts(manifests).texts] if manifests else []
    if not any(texts):
        raise UserError(f"{config.manifest_dir} has no training transcripts. Prepare a corpus that has some.")
    if (needed := len(set("".join(texts)) | {" "}) + 1) > config.vocab_size:
        raise UserError(f"The characters alone need {needed} pieces. Raise --vocab-size.")
    inputs = hashlib.sha256("\n".join([str(config.vocab_size), *texts]).encode()).hexdigest()
    stamp = config.bpe_model.with_name(config.bpe_model.name + ".inputs")
    if config.bpe_model.exists() and not stamp.exists():
        raise UserError(f"{config.bpe_model} was not written by Earful. Choose another --bpe-model.")
    if config.bpe_model.exists() and stamp.read_text() == inputs:
        logger.info("%s is up to date.", config.bpe_model)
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
    config.bpe_model.parent.mkdir(parents=True, exist_ok=True)
    atomic.write_text(stamp, "")
    with atomic.replacing(config.bpe_model) as scratch:
        scratch.write_bytes(model.getvalue())
    atomic.write_text(stamp, inputs)
    logger.info("Wrote %s.", config.bpe_model)
