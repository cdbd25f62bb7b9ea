"""LibriSpeech's layout: SPLIT/SPEAKER/CHAPTER/, with the audio and one transcript file per chapter."""

from pathlib import Path

from earful.prepare.corpus import NO_AUDIO, Corpus, Utterance, transcript
from earful.prepare.folder import find_files
from earful.prepare.kaldi import read_keyed
from earful.prepare.locator import AUDIO_SUFFIXES
from earful.text.files import TextReader

_SPLIT_PREFIXES = ("train", "dev", "test")


def find_splits(root: Path) -> list[Path]:
    """The split folders, if `root` is a LibriSpeech tree, the folder that holds one, or a single split."""
    for candidates in (sorted(root.iterdir()), sorted(root.glob("LibriSpeech/*")), [root]):
        splits = [path for path in candidates if path.name.startswith(_SPLIT_PREFIXES) and path.is_dir()]
        if any(any(split.glob("*/*/*.trans.txt")) for split in splits):
            return splits
    return []


def read_librispeech(name: str, splits: list[Path], reader: TextReader) -> Corpus:
    corpus = Corpus(name)
    for split in splits:
        files = find_files(split, (*AUDIO_SUFFIXES, ".trans.txt"), corpus.rejected)
        audio = [path for path in files if path.suffix.lower() != ".txt"]
        texts = {
            id: (path.parent / f"{id}.flac", transcript(text))
            for path in files
            if path.suffix.lower() == ".txt"
            for id, (_, text) in read_keyed(path, reader).items()
        }
        for path in audio:
            speaker, (_, text) = path.relative_to(split).parts[0], texts.get(path.stem, (path, None))
            corpus.utterances.append(Utterance(path.stem, str(path), split.name, speaker, text))
        for id in sorted(texts.keys() - {path.stem for path in audio}):
            corpus.rejected[str(texts[id][0])] = NO_AUDIO
    return corpus
