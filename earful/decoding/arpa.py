"""A language model's file: ARPA text as any toolkit or editor writes it, or a KenLM binary."""

import math
import mmap
import re
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

from earful.decoding.ngrams import END, NEVER, START, UNKNOWN
from earful.errors import UserError
from earful.io import atomic
from earful.io.identity import digest_of
from earful.text.files import TextReader

HIGHEST_ORDER = 6  # KenLM's.
_KENLM_MAGIC, _ORDER_BYTE = b"mmap lm ", 88
_COUNT = re.compile(r"ngram\s+(\d{1,3})\s*=\s*(\d{1,15})")
_FIELD = re.compile(r"[^ \t]+")  # Other spaces may be a part of a word.
_MOST_NGRAMS_PER_BYTE = 4  # Even if it is compressed.

Lines = Iterator[tuple[int, str]]


class Loaded(NamedTuple):
    kenlm: Any
    words: list[str]  # By their id, which is 0 for <unk>.
    order: int
    comments: frozenset[str] = frozenset()


class _Entry(NamedTuple):
    log: float
    words: list[str]
    backoff: float


def left_out_comment(transcripts: Iterable[str]) -> str:
    """The line with which `earful lm` says that it has kept these out of a model."""
    return f"# Built without the transcripts {digest_of(sorted(transcripts))}"


def load_model(path: Path) -> Loaded:
    if not path.is_file():
        raise UserError(f"--lm {path} does not exist. Check the path.")
    with path.open("rb") as file:
        is_binary = file.read(len(_KENLM_MAGIC)) == _KENLM_MAGIC
    try:
        if is_binary:
            return _load_binary(path)
        comments = takewhile(lambda line: line.startswith("#"), (line for _, line in _lines(path)))
        return _load_arpa(path)._replace(comments=frozenset(comments))
    except (RuntimeError, UnicodeDecodeError) as error:
        cause = str(error).partition("\n")[2].strip() or error  # Its first line is a place in its source.
        raise UserError(f"KenLM cannot read --lm {path} ({cause}). Build the model again.") from error


def _load(path: Path, listed: list[str], order: int) -> Loaded:
    try:
        from flashlight.lib.text.decoder.kenlm import KenLM
        from flashlight.lib.text.dictionary import Dictionary
    except ImportError as error:
        raise UserError("--lm needs an optional package: pip install flashlight-text") from error
    words = list(dict.fromkeys([UNKNOWN, START, END, *filter(None, listed)]))
    return Loaded(KenLM(str(path), Dictionary(words)), words, order)


def _load_binary(path: Path) -> Loaded:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        start = content.rfind(b"<unk>\0")  # Its words end the file, from <unk> on.
        if start <= _ORDER_BYTE:
            raise UserError(f"--lm {path} was built without its words. Give the ARPA file.")
        listed = content[start:].decode(errors="replace").split("\0")
        order = content[_ORDER_BYTE]
    _check_order(path, order)
    return _load(path, listed, order)


def _load_arpa(path: Path) -> Loaded:
    lines = _lines(path)
    counts = _read_counts(path, lines)
    listed = [entry.words[0] for entry in _read_section(path, lines, 1, counts[0])]
    if missing := [word for word in (START, END) if word not in listed]:
        raise UserError(f"--lm {path} lacks {' and '.join(missing)}. Build it with the marks of sentences.")
    order = max(n for n, count in enumerate(counts, 1) if count)
    _check_order(path, order)
    # KenLM reads one dialect only, but far faster than it could be rewritten here.
    if order == len(counts):
        with suppress(RuntimeError, UnicodeDecodeError):  # Its error may quote bytes.
            return _load(path, listed, order)
    with tempfile.TemporaryDirectory(prefix="earful-") as folder:
        copy = Path(folder, "lm.arpa")
        with atomic.naming(copy), copy.open("w", encoding="utf-8") as file:
            file.writelines(_in_kenlms_dialect(path, order))
        return _load(copy, listed, order)


def _check_order(path: Path, order: int) -> None:
    if not 2 <= order <= HIGHEST_ORDER:
        raise UserError(
            f"--lm {path} has order {order}, and the order must be from 2 to {HIGHEST_ORDER}. Build it "
            "again with such an order."
        )


def _in_kenlms_dialect(path: Path, order: int) -> Iterator[str]:
    lines = _lines(path)
    counts = _read_counts(path, lines)[:order]
    yield "\\data\\\n"
    yield from (f"ngram {n}={count}\n" for n, count in enumerate(counts, 1))
    for n, count in enumerate(counts, 1):
        yield f"\n\\{n}-grams:\n"
        for log, words, backoff in _read_section(path, lines, n, count):
            # IRSTLM's rounding leaves some probabilities above 1.
            entry = f"{min(log, 0)}\t{' '.join(words)}"
            yield f"{entry}\t{backoff}\n" if n < order else f"{entry}\n"
    yield "\n\\end\\\n"


def _lines(path: Path) -> Lines:
    stripped = ((number, line.strip(" \t")) for number, line in TextReader().lines(path))
    return ((number, line) for number, line in stripped if line)


def _until_heading(lines: Lines) -> Lines:
    """The heading itself is used up."""
    return takewhile(lambda numbered: not numbered[1].startswith("\\"), lines)


def _read_counts(path: Path, lines: Lines) -> list[int]:
    """KenLM allocates by them unchecked, and would crash."""
    if not any(line == "\\data\\" for _, line in lines):
        raise UserError(f"--lm {path} is neither an ARPA file nor a KenLM binary. Make one with `earful lm`.")
    counts: list[int] = []
    for number, line in _until_heading(lines):
        found = _COUNT.fullmatch(line)
        if (
            not found
            or int(found[1]) != len(counts) + 1
            or int(found[2]) > _MOST_NGRAMS_PER_BYTE * path.stat().st_size
        ):
            raise _damaged(
                path, f"line {number} has no possible count of {len(counts) + 1}-grams: {line[:80]}"
            )
        counts.append(int(found[2]))
    if not counts:
        raise _damaged(path, "it has no counts of n-grams")
    return counts


def _read_section(path: Path, lines: Lines, n: int, count: int) -> Iterator[_Entry]:
    found = 0
    for number, line in _until_heading(lines):
        first, *rest = _FIELD.findall(line)
        try:
            log = max(float(first), NEVER)
            (backoff_text,) = rest[n:] or ["0"]
            backoff = max(float(backoff_text), NEVER)
        except ValueError:
            log = backoff = math.nan
        if len(rest) < n or not math.isfinite(log + backoff):
            raise _damaged(path, f"line {number} is not a {n}-gram: {line[:80]}")
        found += 1
        yield _Entry(log, rest[:n], backoff)
    if found != count:
        raise _damaged(path, f"it announces {count:,} {n}-grams, and has {found:,}")


def _damaged(path: Path, how: str) -> UserError:
    return UserError(f"--lm {path} is damaged: {how}. Build or copy it again.")
