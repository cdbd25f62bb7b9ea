"""fairseq's .tsv, as the rows of a list."""

from pathlib import Path

from earful.errors import UserError
from earful.prepare.locator import AUDIO_SUFFIXES
from earful.prepare.tables import Row
from earful.text.fairseq_tsv import read_tsv
from earful.text.files import TextReader


def fairseq_rows(path: Path, reader: TextReader, audio_root: Path | None) -> list[Row]:
    """NAME.wrd or .ltr has the words. Any other kind of file gives no rows."""
    (_, root, others), lines = read_tsv(path, reader)
    is_folder = (
        "/" in root.replace("\\", "/") or root in (".", "..") or path.with_name(root[:99] or "_").is_dir()
    )
    if others or not is_folder or root.lower().endswith(AUDIO_SUFFIXES) or path.suffix.lower() != ".tsv":
        return []
    rows: list[Row] = []
    for number, name, count in lines:
        if not (name.lower().endswith(AUDIO_SUFFIXES) and all(n.strip().isdigit() for n in count)):
            if not rows:  # The first line was a title.
                return []
            raise UserError(f"{path}, line {number} is not an audio file and its number of samples.")
        rows.append((number, {"path": f"{audio_root.absolute() if audio_root else root}/{name}"}))
    if rows and (words := next(filter(Path.is_file, map(path.with_suffix, (".wrd", ".ltr"))), None)):
        texts = [line for _, line in reader.lines(words)]
        if words.suffix == ".ltr":
            texts = [text.replace(" ", "").replace("|", " ") for text in texts]
        if len(texts) < len(rows) or any(map(str.strip, texts[len(rows) :])):
            raise UserError(f"{words} has {len(texts)} lines, and {path} {len(rows)} files. Each needs one.")
        rows = [(number, row | {"text": text}) for (number, row), text in zip(rows, texts, strict=False)]
    return rows
