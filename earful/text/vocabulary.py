"""Text as token ids: characters, or sentencepiece's pieces. Id 0 is the blank."""

import base64
import hashlib
import json
import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from earful.errors import UserError
from earful.io.ownership import EARLIER
from earful.text.rule import BOUNDARY, TextRule

BLANK = 0
_BYTE, _SPECIAL = re.compile("<0x[0-9A-F]{2}>"), re.compile("<.+>")
_RULE_FIELD, _RULE_MARK = b"\xc2\x0c", b"earful text rule "  # Field 200, of bytes.


def _spelling(token: str) -> bytes:
    if _BYTE.fullmatch(token):
        return bytes.fromhex(token[3:5])
    if _SPECIAL.fullmatch(token):
        return b""
    return token.replace(BOUNDARY, " ").encode()


def earlier_bpe_model(path: Path, identity: str) -> Path:
    """Where `earful bpe` keeps the model with these tokens, once it has replaced it."""
    return path.parent / EARLIER / f"bpe-{identity}.model"


def with_rule(bpe_model: bytes, rule: TextRule) -> bytes:
    """The rule goes into an extension field of the model's file, which sentencepiece passes over."""
    note = _RULE_MARK + json.dumps(asdict(rule)).encode()
    if len(note) >= 2**14:
        raise UserError("--keep-signs names too many characters. Use --text-rule as-written.")
    return bpe_model + _RULE_FIELD + bytes([len(note) % 128 + 128, len(note) // 128]) + note


@dataclass(frozen=True)
class Vocabulary:
    """Checkpoints hold all its fields, so a model needs no other file."""

    tokens: Sequence[str]
    bpe_model: str | None = None  # The model file, in base64. Characters may follow its pieces.
    rule: TextRule = TextRule()

    @classmethod
    def of_characters(cls, texts: Sequence[str], rule: TextRule | None = None) -> Self:
        """`texts` have been through the rule."""
        return cls(["<blank>", BOUNDARY], None, rule or TextRule.for_texts(texts)).extended(texts)

    @classmethod
    def of_bpe_model(cls, path: Path) -> Self:
        if not path.is_file():
            raise UserError(f"--bpe-model {path} does not exist. Make one with `earful bpe`.")
        content = path.read_bytes()
        model = base64.b64encode(content).decode()
        try:
            pieces = cls([], model)._pieces
            vocabulary = cls(["<blank>", *map(pieces.id_to_piece, range(pieces.get_piece_size()))], model)
            _, marked, rule = content.rpartition(_RULE_MARK)
            return replace(
                vocabulary, rule=TextRule(**json.loads(rule)) if marked else vocabulary.default_rule()
            )
        except (RuntimeError, ValueError, TypeError) as error:
            raise UserError(f"{path} is not a sentencepiece model. Make one with `earful bpe`.") from error

    @classmethod
    def of_foreign(
        cls, tokens: Sequence[str], blank: str, boundary: str, silent: Collection[str] = ()
    ) -> tuple[Self, list[int]]:
        """Another toolkit's CTC tokens. Also returns their id for each of ours."""
        order = sorted(range(len(tokens)), key=lambda id: tokens[id] != blank)
        spelling = {token: f"<{token.strip('<>[]')}>" for token in silent}
        spelling |= {blank: "<blank>", boundary: BOUNDARY}
        vocabulary = cls([spelling.get(tokens[id], tokens[id]).replace(" ", BOUNDARY) for id in order])
        return replace(vocabulary, rule=vocabulary.default_rule()), order

    @classmethod
    def of_stored(cls, stored: Mapping[str, Any]) -> Self:
        return cls(stored["tokens"], stored["bpe_model"], TextRule(**stored["rule"]))

    def to_stored(self) -> dict[str, Any]:
        kind = "BPE pieces" if self.bpe_model else "characters"
        return {"identity": self.identity, "description": f"{len(self.tokens) - 1} {kind}", **asdict(self)}

    @property
    def identity(self) -> str:
        return hashlib.sha256("\n".join(self.tokens).encode()).hexdigest()[:16]

    @cached_property
    def spellings(self) -> list[bytes]:
        """Each token's text, in UTF-8. <unk> and its like have none, and <0xE2> is a part of a letter."""
        return [_spelling(token) for token in self.tokens]

    @property
    def alphabet(self) -> set[str]:
        whole = (self.spellings[id] for id, token in enumerate(self.tokens) if not _BYTE.fullmatch(token))
        return set(b"".join(whole).decode()) - {" "}

    def default_rule(self) -> TextRule:
        rule = TextRule.for_alphabet(self.alphabet)
        # The colon of the phoneme a: is no punctuation, even at a word's end.
        signs = {c for token in self._long_tokens for c in token if unicodedata.category(c)[0] in "PS"}
        return replace(rule, keep="".join(sorted({*rule.keep, *(signs - {*self.tokens, BOUNDARY})})))

    @property
    def has_long_tokens(self) -> bool:
        """Such as the phoneme tʃ. Whether it can spell a character then depends on the neighbours."""
        return bool(self._long_tokens)

    def extended(self, texts: Iterable[str]) -> Self:
        """With a token for each character of `texts` that it cannot spell. The old ones keep their ids."""
        words = {word for text in texts for word in re.findall(r"\S+| ", text)}
        needs_space = " " in words and BOUNDARY not in self.tokens and not self.bpe_model
        space = [BOUNDARY] if needs_space else []
        return replace(self, tokens=[*self.tokens, *space, *self.unknown_characters(words - {" "})])

    def unknown_characters(self, words: Iterable[str]) -> list[str]:
        """The characters of these words that it cannot spell."""
        parts = {part for word in set(words) for part in self._split(word)}
        return [part for part in sorted(parts) if self.encode(part) is None]

    def encode(self, text: str) -> list[int] | None:
        """`None` if the vocabulary cannot spell the text."""
        ids = list(self._encode(text))
        return None if BLANK in ids else ids

    def encode_known(self, text: str) -> list[int]:
        """Without the characters that it cannot spell."""
        return [id for id in self._encode(text) if id != BLANK]

    def decode(self, ids: Iterable[int]) -> str:
        return " ".join(b"".join(self.spellings[id] for id in ids).decode(errors="ignore").split())

    def _encode(self, text: str) -> Iterator[int]:
        """The blank stands for a character that has no token."""
        if self.bpe_model:
            parts = self._pieces.encode(text, out_type=str)  # An unknown piece comes as its text.
        else:
            end = BOUNDARY if BOUNDARY in self._ids else ""
            parts = [part for word in text.split() for part in self._split(word + end)]
        for part in parts:
            if part in self._ids:
                yield self._ids[part]
            else:
                yield from (self._ids.get(character, BLANK) for character in part)

    def _split(self, word: str) -> Sequence[str]:
        """Into the fewest tokens, of the ways that leave the fewest characters without one."""
        if not self._long_tokens:
            return word
        longest = max(map(len, self._long_tokens))
        best = [(0, 0, 0)]  # Of each prefix: its unknown characters, its tokens, and where the last begins.
        for end in range(1, len(word) + 1):
            ways = (
                (best[start][0] + (word[start:end] not in self._ids), best[start][1] + 1, start)
                for start in range(max(0, end - longest), end)
                if start == end - 1 or word[start:end] in self._long_tokens
            )
            best.append(min(ways))
        parts = []
        end = len(word)
        while end:
            parts.append(word[best[end][2] : end])
            end = best[end][2]
        return parts[::-1]

    @cached_property
    def _long_tokens(self) -> set[str]:
        """Those of several characters, unless sentencepiece finds them."""
        if self.bpe_model:
            return set()
        return {token for token in self._ids if len(token) > 1 and not _SPECIAL.fullmatch(token)}

    @cached_property
    def _ids(self) -> dict[str, int]:
        """A token also spells what the rule makes of it, unless another does."""
        ids = {token: number for number, token in enumerate(self.tokens)}
        ruled = {
            self.rule.letters(unicodedata.normalize("NFC", token)): number
            for token, number in ids.items()
            if len(token) == 1 or not (self.bpe_model or _SPECIAL.fullmatch(token))
        }
        return {text: number for text, number in ruled.items() if " " not in text} | ids

    @cached_property
    def _pieces(self) -> Any:
        import sentencepiece  # Deferred: models must import on a machine that has only torch.

        pieces = sentencepiece.SentencePieceProcessor()
        pieces.LoadFromSerializedProto(base64.b64decode(self.bpe_model or ""))
        return pieces
