from pathlib import Path

from earful.audio.inspection import clips_of
from earful.cli.flags import Parser
from earful.decoding.transcriber import SearchConfig, Transcriber
from earful.inference import InferenceConfig
from earful.interop.sources import open_model
from earful.text.cells import tab_separated


def run(arguments: list[str]) -> None:
    parser = Parser("transcribe", "Print path<TAB>text for each audio file, of any length.")
    parser.add_argument("checkpoint", type=Path, metavar="CHECKPOINT")
    parser.add_argument("audio", nargs="+", metavar="AUDIO")
    parser.add_settings([SearchConfig, InferenceConfig])
    given = parser.given(arguments)
    search, inference = SearchConfig.from_flags(given), InferenceConfig.from_flags(given)
    transcriber = Transcriber(open_model(given["checkpoint"]), given["checkpoint"], search, inference)
    with clips_of(given["audio"]) as clips:
        for path, text in zip(given["audio"], transcriber.transcribe(clips), strict=True):
            print(tab_separated(path, text), flush=True)
