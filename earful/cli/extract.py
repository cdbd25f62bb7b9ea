from earful.cli.flags import Parser
from earful.inference import InferenceConfig
from earful.labeling.extract import ExtractConfig, extract


def run(arguments: list[str]) -> None:
    parser = Parser("extract", "Write a model's features, or their cluster ids, for audio files or cuts.")
    parser.fromfile_prefix_chars = "@"
    parser.add_argument("audio", nargs="*", metavar="AUDIO", help="files, or @LIST with one on each line")
    parser.add_settings([ExtractConfig, InferenceConfig])
    given = parser.given(arguments)
    extract([path for path in given.pop("audio", []) if path], given)
