"""Recognising, by their content, the files that e242c7c and 7a55758 wrote without listing them.

`OwnFiles` asks only about a name that its list has never had. Once it writes the file, the list decides.
"""

import zipfile
from contextlib import suppress
from pathlib import Path

from earful.io.json_lines import fits, read_json


def is_report(path: Path) -> bool:
    return _begins_with(path, b'<!doctype html>\n<html lang="en"><meta charset="utf-8"><title>Earful report')


def is_notes_table(path: Path) -> bool:
    """rejected.tsv or repaired.tsv."""
    return _begins_with(path, b"path\treason\n")


def is_bpe_model(path: Path) -> bool:
    return path.with_name(f"{path.name}.inputs").exists()


def is_label_file(path: Path) -> bool:
    folder = path.parent
    info = read_json(folder / "info.json")
    if fits(info, format_version=int, num_clusters=int, identity=str) or any(folder.glob(".unfinished-*")):
        return True
    with suppress(OSError, TypeError, AttributeError):
        label_count = sum(read_json(folder / "index.json").values())
        return 2 * label_count == (folder / "labels.bin").stat().st_size
    return False


def is_decoding_result(path: Path) -> bool:
    folder = path.parent
    if fits(read_json(folder / "scores.json"), wer=(int, float), settings=dict):
        return True
    names = ("hypotheses.txt", "errors.txt", "scores.json")
    return folder.parent.name == "decode" and all((folder / name).exists() for name in names)


def is_average(path: Path) -> bool:
    return _is_checkpoint_with(path, "averaged")


def is_import(path: Path) -> bool:
    return _is_checkpoint_with(path, "imported")


def _is_checkpoint_with(path: Path, key: str) -> bool:
    import torch  # Deferred: `earful report` and `earful prepare` start faster without it.

    if not zipfile.is_zipfile(path):
        return False
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except Exception:  # Someone else's file can fail in nearly any way.
        return False
    return fits(checkpoint, format_version=int) and key in checkpoint


def _begins_with(path: Path, opening: bytes) -> bool:
    with path.open("rb") as file:
        return file.read(len(opening)) == opening
