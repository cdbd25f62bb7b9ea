"""CTC beam search with a word n-gram model, through torchaudio's binding of flashlight and KenLM."""

import logging
import mmap
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from earful.batch import FRAME_RATE
from earful.disk import atomic
from earful.errors import UserError, some_of
from earful.text.normalisation import normalise
from earful.text.vocabulary import BLANK, BOUNDARY, Vocabulary

logger = logging.getLogger(__name__)

_KENLM_MAGIC = b"mmap lm "
_LONGEST_SEARCH = 120 * FRAME_RATE


class LanguageModelSearch:
    def __init__(
        self, path: Path, vocabulary: Vocabulary, beam: int, lm_weight: float, word_score: float
    ) -> None:
        try:
            from torchaudio.models.decoder import ctc_decoder
        except (ImportError, RuntimeError) as error:
            raise UserError("--lm needs an optional package: pip install flashlight-text") from error
        self._has_boundary_token = vocabulary.bpe_model is None
        self._begins_word = torch.tensor([token.startswith(BOUNDARY) for token in vocabulary.tokens])
        with atomic.naming(tempfile.gettempdir()), tempfile.TemporaryDirectory() as folder:
            lexicon = Path(folder, "lexicon.txt")
            lexicon.write_text("".join(_lexicon(path, vocabulary)), encoding="utf-8")
            try:
                self._decoder = ctc_decoder(
                    str(lexicon),
                    list(vocabulary.tokens),
                    str(path),
                    beam_size=beam,
                    beam_size_token=50,
                    lm_weight=lm_weight,
                    word_score=word_score,
                    blank_token=vocabulary.tokens[BLANK],
                    sil_token=BOUNDARY if self._has_boundary_token else vocabulary.tokens[BLANK],
                )
            except RuntimeError as error:
                cause = " ".join(str(error).split())[-200:]
                raise UserError(f"KenLM cannot read --lm {path} ({cause}). Check the file.") from error

    def __call__(self, log_probs: Tensor) -> str:
        """(frames, tokens) -> words"""
        log_probs = log_probs.cpu()
        parts = log_probs.tensor_split(self._joins(log_probs.argmax(-1)))
        return " ".join(filter(None, map(self._search, parts)))

    def _joins(self, path: Tensor) -> list[int]:
        """The search keeps every frame's beam, so a long recording is split, in long pauses between words."""
        spoken = (path != BLANK).nonzero()[:, 0]
        begins_word = self._begins_word[path[spoken]]
        if self._has_boundary_token:
            # That token ends a word.
            begins_word = begins_word[:-1] & ~begins_word[1:]
        else:
            begins_word = begins_word[1:] & ((path[spoken].diff() != 0) | (spoken.diff() > 1))
        # The frame at which each word but the first begins, and the blanks before it.
        starts, pauses = spoken[1:][begins_word], spoken.diff()[begins_word]
        joins = [0]
        while len(path) - joins[-1] > _LONGEST_SEARCH:
            limit = joins[-1] + _LONGEST_SEARCH
            first, last = torch.searchsorted(
                starts, torch.tensor([limit - _LONGEST_SEARCH // 2, limit])
            ).tolist()
            joins.append(int(starts[first + pauses[first:last].argmax()]) if first < last else limit)
        return joins[1:]

    def _search(self, log_probs: Tensor) -> str:
        if not self._has_boundary_token:
            # The decoder lets a word's last token last one frame only, so shorten runs of a token to one.
            path = log_probs.argmax(-1)
            log_probs = log_probs[(path == BLANK) | (path.diff(prepend=torch.tensor([BLANK])) != 0)]
        (hypotheses,) = self._decoder(log_probs[None].contiguous())
        return normalise(" ".join(hypotheses[0].words)) if hypotheses else ""


def _lexicon(path: Path, vocabulary: Vocabulary) -> list[str]:
    """Each word is spelt from its normalised form, which maps the model's case onto ours."""
    lines, unspellable = [], []
    for word in _words(path):
        if word.startswith("<") or not normalise(word):
            continue
        if tokens := vocabulary.encode(normalise(word)):
            lines.append(f"{word} {' '.join(vocabulary.tokens[token] for token in tokens)}\n")
        else:
            unspellable.append(word)
    if len(lines) <= len(unspellable):
        raise UserError(
            f"The recogniser can spell only {len(lines)} words of --lm {path}, and not "
            f"{some_of(unspellable)}. Use a word model of the same language and script."
        )
    if unspellable:
        logger.warning("The recogniser cannot spell these words of %s: %s.", path, some_of(unspellable))
    return lines


def _words(path: Path) -> Iterator[str]:
    if not path.is_file():
        raise UserError(f"--lm {path} does not exist. Check the path.")
    with path.open("rb") as file:
        if file.read(len(_KENLM_MAGIC)) == _KENLM_MAGIC:  # Its words end the file, from <unk> on.
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
                if (start := content.rfind(b"<unk>\0")) < 0:
                    raise UserError(f"--lm {path} was built without its words. Give the ARPA file.")
                yield from content[start:].decode(errors="replace").split("\0")
            return
        file.seek(0)
        if not any(line.strip() == b"\\1-grams:" for line in file):
            raise UserError(
                f"--lm {path} is neither an ARPA file nor a KenLM binary. If it is compressed, unpack it."
            )
        for line in file:
            if line.startswith(b"\\"):
                return
            yield from (word.decode(errors="replace") for word in line.split()[1:2])
