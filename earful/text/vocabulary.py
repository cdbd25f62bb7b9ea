"""Text as token ids: characters, or sentencepiece's pieces. Id 0 is the blank."""

import base64
import hashlib
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from earful.disk.ownership import EARLIER
from earful.errors import UserError

BLANK = 0
BOUNDARY = "\N{LOWER ONE EIGHTH BLOCK}"  # It begins sentencepiece's words, and ends a word of characters.


def earlier_bpe_model(path: Path, identity: str) -> Path:
    """Where `earful bpe` keeps the model with these tokens, once it has replaced it."""
    return path.parent / EARLIER / f"bpe-{identity}.model"


@dataclass(frozen=True)
class Vocabulary:
    """Checkpoints hold both fields, so a model needs no other file."""

    tokens: Sequence[str]
    bpe_model: str | None = None  # The model file, in base64.

    @classmethod
    def of_characters(cls, texts: Iterable[str]) -> Self:
        characters = {character for text in texts for character in text}
        return cls(["<blank>", BOUNDARY, *sorted(characters - {" "})])

    @classmethod
    def of_bpe_model(cls, path: Path) -> Self:
        if not path.is_file():
            raise UserError(f"--bpe-model {path} does not exist. Make one with `earful bpe`.")
        model = base64.b64encode(path.read_bytes()).decode()
        try:
            pieces = cls([], model)._pieces
            return cls(["<blank>", *map(pieces.id_to_piece, range(pieces.get_piece_size()))], model)
        except RuntimeError as error:
            raise UserError(f"{path} is not a sentencepiece model. Make one with `earful bpe`.") from error

    @classmethod
    def of_foreign(
        cls, tokens: Sequence[str], blank: str, boundary: str, silent: Collection[str] = ()
    ) -> tuple[Self, list[int]]:
        """Another toolkit's CTC tokens. Also returns their id for each of ours."""
        order = sorted(range(len(tokens)), key=lambda id: tokens[id] != blank)
        spelling = {token: f"<{token.strip('<>[]')}>" for token in silent} | {
            blank: "<blank>",
            boundary: BOUNDARY,
        }
        return cls([spelling.get(tokens[id], tokens[id]).replace(" ", BOUNDARY) for id in order]), order

    @property
    def identity(self) -> str:
        return hashlib.sha256("\n".join(self.tokens).encode()).hexdigest()[:16]

    def encode(self, text: str) -> list[int] | None:
        """`None` if the vocabulary cannot spell the text."""
        if self.bpe_model:
            ids = self._pieces.encode(text)
            return None if self._pieces.unk_id() in ids else [piece + 1 for piece in ids]
        spelling = "".join(word + BOUNDARY for word in text.split())
        return [self._ids[letter] for letter in spelling] if self._ids.keys() >= set(spelling) else None

    def decode(self, ids: Iterable[int]) -> str:
        spelling = "".join(token for token in map(self.tokens.__getitem__, ids) if not token.startswith("<"))
        return " ".join(spelling.replace(BOUNDARY, " ").split())

    @cached_property
    def _ids(self) -> dict[str, int]:
        ids = {token: number for number, token in enumerate(self.tokens)}
        return {token.upper(): number for token, number in ids.items()} | ids  # Imports may be in lower case.

    @cached_property
    def _pieces(self) -> Any:
        import sentencepiece  # Deferred: models must import on a machine that has only torch.

        pieces = sentencepiece.SentencePieceProcessor()
        pieces.LoadFromSerializedProto(base64.b64decode(self.bpe_model or ""))
        return pieces
