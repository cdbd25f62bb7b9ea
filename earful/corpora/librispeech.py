"""LibriSpeech's layout: SPLIT/SPEAKER/CHAPTER/, with the audio and one transcript file per chapter."""

from pathlib import Path

from earful.corpora.corpus import Corpus, Utterance
from earful.corpora.folder import AUDIO_SUFFIXES, find_files
from earful.errors import UserError

_SPLIT_PREFIXES = ("train", "dev", "test")


def find_splits(root: Path) -> list[Path]:
    """The split folders, if `root` is a LibriSpeech tree, the folder that holds one, or a single split."""
    for candidates in (sorted(root.iterdir()), sorted(root.glob("LibriSpeech/*")), [root]):
        splits = [path for path in candidates if path.name.startswith(_SPLIT_PREFIXES) and path.is_dir()]
        if any(any(split.glob("*/*/*.trans.txt")) for split in splits):
            return splits
    return []


def read_librispeech(name: str, splits: list[Path]) -> Corpus:
    corpus = Corpus(name, {})
    for split in splits:
        audio = find_files(split, AUDIO_SUFFIXES)
        lines = {
            id: line for path in find_files(split, (".trans.txt",)) for id, line in _read_transcripts(path)
        }
        texts = {id: text for id, (text, _) in lines.items()}
        corpus.splits[split.name] = [
            Utterance(path.stem, path, path.relative_to(split).parts[0], texts.get(path.stem))
            for path in audio
        ]
        for id in sorted(lines.keys() - {path.stem for path in audio}):
            corpus.rejected[lines[id][1] / f"{id}.flac"] = "it has a transcript, but the audio is missing"
    return corpus


def _read_transcripts(path: Path) -> list[tuple[str, tuple[str, Path]]]:
    try:
        lines = [line.split() for line in path.read_text(encoding="utf-8-sig").splitlines()]
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text ({error.reason}). Save it as UTF-8.") from error
    return [(words[0], (" ".join(words[1:]), path.parent)) for words in lines if words]
