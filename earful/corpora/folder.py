"""A folder of audio at any depth, with transcripts beside the files or in metadata lists."""

import os
import unicodedata
from dataclasses import replace
from pathlib import Path

from earful.corpora.corpus import NO_AUDIO, Corpus, Utterance, ids_of_files, slug, split_named, tidy
from earful.corpora.lists import read_list
from earful.corpora.locator import AUDIO_SUFFIXES
from earful.corpora.text_files import TextReader

_METADATA = ("metadata.csv", "metadata.tsv", "metadata.jsonl")


def find_files(root: Path, suffixes: tuple[str, ...], unlisted: dict[str, str]) -> list[Path]:
    """Follows links, visits each folder once, and passes over hidden names.

    `unlisted` receives the folders that cannot be read, with the reason.
    """

    def note(error: OSError) -> None:
        unlisted[error.filename] = str(error.strerror).lower()

    found, visited = [], set()
    for folder, subfolders, names in os.walk(root, onerror=note, followlinks=True):
        # A link to a folder above would bring in everything beside the corpus.
        if (real := os.path.realpath(folder)) in visited or Path(real) in root.parents:
            subfolders.clear()
            continue
        visited.add(real)
        subfolders[:] = sorted(name for name in subfolders if not name.startswith((".", "__MACOSX")))
        found += [Path(folder, name) for name in names if name.lower().endswith(suffixes) and name[0] != "."]
    return sorted(found)


def read_folder(root: Path, reader: TextReader, audio_root: Path | None) -> Corpus:
    """The top folders are speakers, or splits with speakers below them if one of them is `train`."""
    corpus = Corpus(slug(root.name) or "audio")
    files = find_files(root, (*AUDIO_SUFFIXES, ".txt", *_METADATA), corpus.rejected)
    texts = {_without_suffix(path): path for path in files if path.suffix.lower() == ".txt"}
    listed: dict[str, list[Utterance]] = {}
    for path in files:
        if path.name.lower() in _METADATA:
            part = read_list(path, reader, audio_root)
            corpus.rejected |= part.rejected
            for utterance in part.utterances:
                listed.setdefault(utterance.path, []).append(utterance)

    audio = [str(path) for path in files if path.name.lower().endswith(AUDIO_SUFFIXES)]
    ids = ids_of_files(dict.fromkeys([*audio, *listed]), root)
    has_splits = any((split_named(path.name) or "").startswith("train") for path in root.glob("*/"))
    for file, id in ids.items():
        folders = Path(file).relative_to(root).parts[:-1] if Path(file).is_relative_to(root) else ()
        split = split_named(folders[0]) if has_splits and folders else None
        speaker = next(iter(folders[bool(split) :]), None)
        beside = texts.get(_without_suffix(Path(file)))
        text = tidy(" ".join(line for _, line in reader.lines(beside))) if beside else None
        for row in listed.get(file, [Utterance(id, file)]):
            corpus.utterances.append(
                replace(
                    row,
                    id=id if row.id == row.recording else row.id,
                    recording=id,
                    split=split or row.split,
                    speaker=row.speaker or speaker,
                    text=row.text or (None if row.span else text),
                )
            )
    orphans = texts.keys() - {_without_suffix(Path(file)) for file in ids}
    if len(orphans) < len(texts):  # Otherwise they are notes and licences.
        corpus.rejected |= {str(texts[name]): NO_AUDIO for name in sorted(orphans)}
    return corpus


def _without_suffix(path: Path) -> str:
    """a.wav goes with a.txt or with a.wav.txt."""
    bare = path.with_suffix("")
    if path.suffix.lower() == ".txt" and bare.suffix.lower() in AUDIO_SUFFIXES:
        bare = bare.with_suffix("")
    return unicodedata.normalize("NFC", str(bare))
