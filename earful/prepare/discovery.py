"""Which of a folder's files say something about its audio. Each is judged by its first lines."""

import re
from collections.abc import Container, Iterable
from contextlib import suppress
from itertools import islice
from pathlib import Path

from earful.audio.suffixes import AUDIO_SUFFIXES
from earful.errors import UserError
from earful.prepare.columns import names_audio, roles_among
from earful.prepare.fairseq import is_fairseq
from earful.prepare.file_index import FileIndex
from earful.prepare.lhotse_cuts import kind_of_manifest
from earful.prepare.lists import rows_of
from earful.prepare.parts import name_for_split
from earful.prepare.split_names import split_named
from earful.prepare.transcripts import key_and_rest
from earful.text.files import TextReader

_LIST_SUFFIXES = (".tsv", ".csv", ".jsonl", ".json", ".parquet")
_OUR_TABLES = ("rejected.tsv", "repaired.tsv")
_LINES = 50
_SEPARATORS = re.compile(r"\s*[\t,;|]\s*")
_NAMES_TEXT = re.compile("trans|text|prompt|sentence|metadata", re.I)


def has_list_suffix(path: Path) -> bool:
    return path.name.lower().removesuffix(".gz").endswith(_LIST_SUFFIXES)


def without_our_files(files: list[Path]) -> list[Path]:
    """A folder of manifests may lie inside a corpus, or be the corpus's own folder."""
    ledgers = {path for path in files if path.name.endswith(".prepared.json")}
    folders = {path.parent for path in ledgers}

    def is_ours(path: Path) -> bool:
        corpus, cuts, _ = path.name.partition("_cuts_")
        if cuts:  # Earlier manifests lie further down.
            return any(folder / f"{corpus}.prepared.json" in ledgers for folder in path.parents)
        return path.name.endswith(".prepared.json") or (path.name in _OUR_TABLES and path.parent in folders)

    return [path for path in files if not is_ours(path)] if ledgers else files


def kaldi_folders(files: Iterable[Path]) -> list[Path]:
    """Without the copies that Kaldi makes for parallel jobs, as in train/split4/1."""
    folders = (path.parent for path in files if path.name == "wav.scp")
    return [folder for folder in folders if not re.fullmatch(r"split\d+(utt)?", folder.parent.name)]


def is_list(path: Path, index: FileIndex, reader: TextReader) -> bool:
    """Whether it can be read as a list, and has transcripts or splits."""
    if path.stem.lower() == "metadata" and path.suffix.lower() in (".csv", ".tsv", ".jsonl"):
        return True
    if ".json" in path.name.lower() and kind_of_manifest(path):
        return True
    for lenient in _lenient(reader):
        with suppress(UserError, OSError):
            if is_fairseq(path, lenient):
                return True
            rows = [row for _, row in islice(rows_of(path, lenient), _LINES)]
            roles = roles_among({name for row in rows for name in row})
            cells = [cell for row in rows for cell in row.values() if isinstance(cell, str)]
            if not names_audio(roles) or not ("path" in roles or any(map(index.matches, cells))):
                return False
            has_splits = any(split_named(cell) for cell in cells if len(cell) < 20 and "." not in cell)
            return has_splits or _names_a_split(path) or not roles.isdisjoint(("text", "split", "subset"))
    return False


def is_keyed_text(path: Path, index: FileIndex, reader: TextReader) -> bool:
    """Whether its lines begin with names of audio files, and it is of a split or of transcripts."""
    lines = [key_and_rest(line) for line in _head(path, reader)]
    keyed = [(key, rest) for key, rest in lines if key and index.matches(key)]
    if not keyed:  # The audio may be only a part of the corpus.
        is_named = _NAMES_TEXT.search(path.stem) and len(lines) == _LINES
        return bool(is_named) and any(
            index.matches(key_and_rest(line)[0]) for line in _head(path, reader, None)
        )
    if _names_a_split(path):
        return True
    has_paths = all(key.lower().endswith(AUDIO_SUFFIXES) for key, _ in keyed)
    return any(_is_prose(rest) for _, rest in keyed) if has_paths else bool(_NAMES_TEXT.search(path.stem))


def seems_needed(path: Path, index: FileIndex, transcribed: Container[str], reader: TextReader) -> bool:
    """Whether a file that cannot be read as a list seems to hold splits, or transcripts that are missing."""
    is_table = path.suffix.lower() != ".txt"
    rows = [
        [cell.strip('"') for cell in _SEPARATORS.split(line.strip())] if is_table else key_and_rest(line)
        for line in _head(path, reader)
    ]
    if is_table and rows and len(rows[0]) > 1 and "split" in roles_among(rows[0]):
        return True
    for cells in rows:
        if files := [file for cell in cells if not cell.isdecimal() for file in index.matches(cell)[:1]]:
            if _names_a_split(path) or any(split_named(cell) for cell in cells if cell.isalpha()):
                return True
            has_words = any(map(_is_prose, cells)) or "text" in roles_among(rows[0])
            if has_words and files[0] not in transcribed:
                return True
    return False


def _names_a_split(path: Path) -> bool:
    return bool(split_named(name_for_split(path), expected=True))


def _is_prose(text: str) -> bool:
    words = [word for word in text.split() if re.fullmatch(r"\W*[^\W\d_][^\d_/]*", word)]
    return len(words) > 1 or (bool(words) and not text.isascii())


def _lenient(reader: TextReader) -> list[TextReader]:
    """To look at a file is not to read it: a list in another encoding must be found, and then refused."""
    return [TextReader(reader.encoding), TextReader("latin-1")]


def _head(path: Path, reader: TextReader, count: int | None = _LINES) -> list[str]:
    for lenient in _lenient(reader):
        with suppress(UserError, OSError):
            return [line for _, line in islice(lenient.lines(path), count) if line.strip()]
    return []
