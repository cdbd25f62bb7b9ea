from pathlib import Path

from earful.cli.flags import Parser
from earful.decoding.transcriber import SearchConfig
from earful.inference import InferenceConfig
from earful.tasks.transcribe import TranscribeConfig, transcribe


def run(arguments: list[str]) -> None:
    parser = Parser(
        "transcribe",
        "Print path<TAB>text for each audio file, of any length, or word times or subtitles. With --cuts, "
        "write a manifest of the model's transcripts for self-training.",
    )
    parser.add_argument("checkpoint", type=Path, metavar="CHECKPOINT")
    # With nargs="*", argparse would take no files after a flag.
    parser.add_argument(
        "audio", nargs="+", metavar="AUDIO", help="files, unless --cuts is given"
    ).required = False
    parser.add_settings([TranscribeConfig, SearchConfig, InferenceConfig])
    given = parser.given(arguments)
    settings = (
        TranscribeConfig.from_flags(given),
        SearchConfig.from_flags(given),
        InferenceConfig.from_flags(given),
    )
    transcribe(given["checkpoint"], given.get("audio", []), *settings)
