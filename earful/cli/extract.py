from pathlib import Path

from earful.cli.flags import Parser
from earful.inference import InferenceConfig
from earful.labeling.extract import ExtractConfig, extract
from earful.text.files import TextReader


def run(arguments: list[str]) -> None:
    parser = Parser("extract", "Write a model's features, or their cluster ids, for audio files or cuts.")
    parser.add_argument("audio", nargs="*", metavar="AUDIO", help="files, or @LIST with one on each line")
    parser.add_settings([ExtractConfig, InferenceConfig])
    given = parser.given(arguments)
    reader, paths = TextReader(), []
    for word in given.pop("audio", []):
        paths += (
            [line.strip() for _, line in reader.lines(Path(word[1:]))] if word.startswith("@") else [word]
        )
    extract(list(filter(None, paths)), ExtractConfig.from_flags(given), InferenceConfig.from_flags(given))
