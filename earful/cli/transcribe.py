from pathlib import Path

from earful.cli.flags import Parser
from earful.data.audio import Clip
from earful.decoding.transcriber import SearchConfig, Transcriber
from earful.inference import InferenceConfig
from earful.interop.sources import open_model


def run(arguments: list[str]) -> None:
    parser = Parser("transcribe", "Print path<TAB>text for each audio file, of any length.")
    parser.add_argument("checkpoint", type=Path, metavar="CHECKPOINT")
    parser.add_argument("audio", nargs="+", metavar="AUDIO")
    parser.add_settings([SearchConfig, InferenceConfig])
    given = parser.given(arguments)
    clips = [Clip.of_file(path) for path in given["audio"]]
    transcriber = Transcriber(open_model(given["checkpoint"]), given["checkpoint"], given)
    for clip, text in zip(clips, transcriber.transcribe(clips), strict=True):
        print(clip.path, text, sep="\t", flush=True)
