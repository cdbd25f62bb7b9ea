"""A folder of audio at any depth, with transcripts beside the files or in metadata lists."""

import logging
import os
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path

from earful.errors import UserError, some_of
from earful.prepare.corpus import (
    NO_AUDIO,
    Corpus,
    Utterance,
    ids_of_files,
    is_plain_split,
    name_and_split,
    slug,
    split_named,
    transcript,
)
from earful.prepare.lists import read_list
from earful.prepare.locator import AUDIO_SUFFIXES
from earful.prepare.shards.names import SHAR_SUFFIXES, SHARD_SUFFIXES, as_shard, folder_of_shards
from earful.text.files import TextReader

logger = logging.getLogger(__name__)

_MOST_NOTES = 3  # So many .txt files without audio may be a README and licences.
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


def read_folder(
    root: Path, reader: TextReader, audio_root: Path | None, is_ours: Callable[[str], bool]
) -> Corpus:
    """`is_ours` tells the copies that Earful made, as the manifests may be inside the folder."""
    name, own_split = (
        name_and_split(root) if is_plain_split(root.name) else (slug(root.name) or "audio", None)
    )
    corpus, listed = Corpus(name), dict[str, list[Utterance]]()
    suffixes = (*AUDIO_SUFFIXES, ".txt", *_METADATA, *SHARD_SUFFIXES, *SHAR_SUFFIXES)
    files = [path for path in find_files(root, suffixes, corpus.rejected) if not is_ours(str(path))]
    for path in files:
        if path.name.lower() in _METADATA:
            part = read_list(path, reader, audio_root)
            corpus.rejected, corpus.has_lists = corpus.rejected | part.rejected, True
            for utterance in part.utterances:
                listed.setdefault(utterance.path, []).append(utterance)
    audio = [str(path) for path in files if path.name.lower().endswith(AUDIO_SUFFIXES)]
    shards = [*dict.fromkeys(filter(None, map(as_shard, files)))]
    if shards and not audio and not listed:
        return replace(folder_of_shards(root, shards), rejected=corpus.rejected)
    if unread := [path.name for path in shards if path.suffix.lower() in (".tar", ".parquet")]:
        logger.warning(
            f"{root} has audio files, so its shards are not read: {some_of(unread)}. To read them, name "
            "them by a pattern."
        )
    ids = ids_of_files(dict.fromkeys([*audio, *listed]), root)
    texts = _transcripts(
        [path for path in files if path.suffix.lower() == ".txt"], ids, reader, corpus.rejected
    )
    places = _splits_and_speakers(root, audio)
    for file, id in ids.items():
        split, speaker = places.get(file, (None, None))
        for row in listed.get(file, [Utterance(id, file)]):
            corpus.utterances.append(
                replace(
                    row,
                    id=id if row.id == row.recording else row.id,
                    recording=id,
                    split=split or own_split or row.split,
                    speaker=row.speaker or speaker,
                    text=row.text or (row.text if row.span else texts.get(file, row.text)),
                )
            )
    return corpus


def _splits_and_speakers(root: Path, audio: list[str]) -> dict[str, tuple[str | None, str | None]]:
    """The top folders may be splits. The speakers are the first level below at which folders differ."""
    folders = {file: file.removeprefix(f"{root}/").split("/")[:-1] for file in audio}
    splits = {parts[0]: split_named(parts[0]) for parts in folders.values() if parts}
    if not any(is_plain_split(top) or (split or "").startswith("train") for top, split in splits.items()):
        splits = {}
    split_of = {file: splits.get(parts[0]) if parts else None for file, parts in folders.items()}
    below = {file: parts[bool(split_of[file]) :] for file, parts in folders.items()}
    depth = len(os.path.commonprefix(list(below.values())))  # noqa: RUF071  These are lists of names.
    return {file: (split_of[file], next(iter(parts[depth:]), None)) for file, parts in below.items()}


def _transcripts(
    files: list[Path], audio: Collection[str], reader: TextReader, rejected: dict[str, str]
) -> dict[str, str | None]:
    """A transcript lies beside its audio, or anywhere if nothing else has its name."""
    unpaired = {_without_suffix(path): path for path in files}
    names = {file: _without_suffix(Path(file)) for file in audio}
    pairs = {file: unpaired[name] for file, name in names.items() if name in unpaired}
    stems = Counter(name.rpartition("/")[2] for name in [*unpaired, *names.values()])
    by_stem = {stem: path for name, path in unpaired.items() if stems[stem := name.rpartition("/")[2]] == 2}
    pairs |= {
        file: by_stem[stem] for file, name in names.items() if (stem := name.rpartition("/")[2]) in by_stem
    }
    orphans = sorted(set(files).difference(pairs.values()))
    if pairs or len(orphans) > _MOST_NOTES:
        rejected |= dict.fromkeys(map(str, orphans), NO_AUDIO)
    texts = {}
    for file, path in pairs.items():
        try:
            texts[file] = transcript(" ".join(line for _, line in reader.lines(path)))
        except (UserError, OSError) as error:
            rejected[str(path)] = f"it is a transcript that cannot be read ({error})"
    return texts


def _without_suffix(path: Path) -> str:
    """a.wav goes with a.txt or with a.wav.txt."""
    bare = path.with_suffix("")
    if path.suffix.lower() == ".txt" and bare.suffix.lower() in AUDIO_SUFFIXES:
        bare = bare.with_suffix("")
    return unicodedata.normalize("NFC", str(bare))
