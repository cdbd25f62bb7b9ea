"""fairseq's .tsv, as the rows of a list."""

from pathlib import Path

from earful.corpora.locator import AUDIO_SUFFIXES
from earful.corpora.tables import Row
from earful.corpora.text_files import TextReader
from earful.errors import UserError


def fairseq_rows(path: Path, reader: TextReader, audio_root: Path | None) -> list[Row]:
    """A root folder, then a path per line, perhaps with its sample count. NAME.wrd or .ltr has the words.

    Any other file gives no rows.
    """
    lines = ((number, line.strip().split("\t")) for number, line in reader.lines(path) if line.strip())
    _, (root, *others) = next(lines, (0, [""]))
    is_folder = (
        "/" in root.replace("\\", "/") or root in (".", "..") or path.with_name(root[:99] or "_").is_dir()
    )
    if others or not is_folder or root.lower().endswith(AUDIO_SUFFIXES) or path.suffix.lower() != ".tsv":
        return []
    rows: list[Row] = []
    for number, (name, *count) in lines:
        if not (name.strip().lower().endswith(AUDIO_SUFFIXES) and all(n.strip().isdigit() for n in count)):
            if not rows:  # The first line was a title.
                return []
            raise UserError(f"{path}, line {number} is not an audio file and its number of samples.")
        rows.append((number, {"path": f"{audio_root.absolute() if audio_root else root}/{name.strip()}"}))
    if rows and (words := next(filter(Path.is_file, map(path.with_suffix, (".wrd", ".ltr"))), None)):
        texts = [line for _, line in reader.lines(words)]
        if words.suffix == ".ltr":
            texts = [text.replace(" ", "").replace("|", " ") for text in texts]
        if len(texts) < len(rows) or any(map(str.strip, texts[len(rows) :])):
            raise UserError(f"{words} has {len(texts)} lines, and {path} {len(rows)} files. Each needs one.")
        rows = [(number, row | {"text": text}) for (number, row), text in zip(rows, texts, strict=False)]
    return rows
