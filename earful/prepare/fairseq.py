"""fairseq's .tsv, as the rows of a list."""

from itertools import islice
from pathlib import Path

from earful.audio.suffixes import AUDIO_SUFFIXES
from earful.errors import UserError
from earful.prepare.tables import Row
from earful.text.fairseq_tsv import TsvLine, read_tsv
from earful.text.files import TextReader


def is_fairseq(path: Path, reader: TextReader) -> bool:
    """Whether it begins with a folder, and goes on with an audio file."""
    if path.suffix.lower() != ".tsv":
        return False
    (_, root, others), lines = read_tsv(path, reader)
    name = root[:99].replace("\\", "/")
    is_folder = (
        "/" in root.replace("\\", "/") or root in (".", "..") or (path.parent / (name or "_")).is_dir()
    )
    if others or not is_folder or root.lower().endswith(AUDIO_SUFFIXES):
        return False
    return any(map(_is_file_and_count, islice(lines, 1)))


def _is_file_and_count(line: TsvLine) -> bool:
    return line.path.lower().endswith(AUDIO_SUFFIXES) and all(n.strip().isdigit() for n in line.others)


def fairseq_rows(path: Path, reader: TextReader, audio_root: Path | None) -> list[Row]:
    """NAME.wrd or .ltr has the words. Any other kind of file gives no rows."""
    if not is_fairseq(path, reader):
        return []
    (_, root, _), lines = read_tsv(path, reader)
    rows: list[Row] = []
    for line in lines:
        if not _is_file_and_count(line):
            raise UserError(f"{path}, line {line.number} is not an audio file and its number of samples.")
        rows.append((line.number, {"path": f"{audio_root.absolute() if audio_root else root}/{line.path}"}))
    if words := next(filter(Path.is_file, map(path.with_suffix, (".wrd", ".ltr"))), None):
        texts = [line for _, line in reader.lines(words)]
        if words.suffix == ".ltr":
            texts = [text.replace(" ", "").replace("|", " ") for text in texts]
        if len(texts) < len(rows) or any(map(str.strip, texts[len(rows) :])):
            raise UserError(f"{words} has {len(texts)} lines, and {path} {len(rows)} files. Each needs one.")
        rows = [(number, row | {"text": text}) for (number, row), text in zip(rows, texts, strict=False)]
    return rows
