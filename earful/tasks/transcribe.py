"""`earful transcribe`: the words in audio files, with their times."""

import json
import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from earful.audio.inspection import clips_of
from earful.audio.names import file_name, ids_of_paths
from earful.data.splits import LONGEST_UNCUT
from earful.decoding.transcriber import SearchConfig, Transcriber
from earful.decoding.words import Word, as_ctm, as_srt, as_text, as_vtt
from earful.errors import UserError
from earful.inference import InferenceConfig
from earful.interop.sources import open_model
from earful.io.ownership import OwnFiles
from earful.settings import Settings, setting
from earful.tasks.live import live_words
from earful.tasks.self_training import label_manifest
from earful.text.tsv import tab_separated

logger = logging.getLogger(__name__)


def _as_json(path: str, words: list[Word]) -> str:
    timed = [
        {"word": w.text, "start": w.start, "end": w.end, "confidence": round(w.confidence, 3)} for w in words
    ]
    return json.dumps({"path": path, "text": as_text(words), "words": timed}, ensure_ascii=False) + "\n"


# format -> a function of a file's path, its id and its words
_FORMATS: dict[str, Callable[[str, str, list[Word]], str]] = {
    "text": lambda path, id, words: as_text(words) + "\n",
    "json": lambda path, id, words: _as_json(path, words),
    "ctm": lambda path, id, words: as_ctm(id, words),
    "srt": lambda path, id, words: as_srt(words),
    "vtt": lambda path, id, words: as_vtt(words),
}
_FILES = ("audio files in place of --cuts", lambda settings: not settings.cuts)
_CUTS = ("--cuts", lambda settings: settings.cuts)


@dataclass(frozen=True)
class TranscribeConfig(Settings):
    """Output"""

    format: str = setting(
        "text", "json and ctm have each word's times and confidence", choices=tuple(_FORMATS), needs=_FILES
    )
    out_dir: Path | None = setting(
        None, "where a file for each recording goes; none: print them", needs=_FILES
    )
    keep_non_speech: bool = setting(
        False, f"also transcribe the music and noise in files of over {LONGEST_UNCUT:g} s", needs=_FILES
    )
    stream: bool = setting(
        False, "with - as the file, print the words of live, raw 16 kHz audio on standard input", needs=_FILES
    )
    cuts: Path | None = setting(None, "for self-training, a manifest to transcribe in place of audio files")
    out_cuts: Path | None = setting(
        None, "the manifest to write, of its untranscribed cuts with the model's words", needs=_CUTS
    )
    min_confidence: float = setting(
        0.8, "leave out a cut whose words have a lower mean confidence", at_least=0, at_most=1, needs=_CUTS
    )


def transcribe(
    model: Path, paths: list[str], config: TranscribeConfig, search: SearchConfig, inference: InferenceConfig
) -> None:
    if bool(paths) == bool(config.cuts):
        raise UserError("Name either audio files or a manifest, with --cuts.")
    if config.cuts:
        if not config.out_cuts:
            raise UserError("Name the manifest to write with --out-cuts.")
        label_manifest(model, config.cuts, config.out_cuts, config.min_confidence, search, inference)
        return
    if config.stream or "-" in paths:
        _transcribe_live(model, paths, config, search, inference)
        return
    if config.format in ("srt", "vtt") and len(paths) > 1 and not config.out_dir:
        raise UserError(f"One {config.format} file is for one recording. For several, give --out-dir.")
    transcriber = Transcriber(open_model(model), model, search, inference)
    ids = list(ids_of_paths(paths))
    suffix = "txt" if config.format == "text" else config.format
    names = {id: file_name(id, suffix) for id in ids}
    with clips_of(paths) as clips:
        files = OwnFiles(config.out_dir, "--out-dir") if config.out_dir else None
        if files:
            files.check(names.values())
        for path, id, words in zip(paths, ids, transcriber.words(clips, config.keep_non_speech), strict=True):
            output = _FORMATS[config.format](path, id, words)
            if files:
                files.write({names[id]: output})
                logger.info("Wrote %s.", files.folder / names[id])
            elif config.format == "text":
                print(tab_separated(path, output.rstrip("\n")), flush=True)
            else:
                print(output, end="", flush=True)


def _transcribe_live(
    model: Path, paths: list[str], config: TranscribeConfig, search: SearchConfig, inference: InferenceConfig
) -> None:
    if not config.stream or paths != ["-"]:
        raise UserError(
            "--stream 1 goes with - alone, for standard input. To stream a file's audio, give --chunk-size."
        )
    config.refuse(["out_dir", "keep_non_speech"], "audio files in place of --stream 1")
    if config.format in ("srt", "vtt"):
        raise UserError(f"--stream 1 prints text, json or ctm, but not {config.format}.")
    stream = Transcriber(open_model(model), model, search, inference).stream()
    has_begun = False
    for words in filter(None, live_words(stream)):
        if config.format == "text":
            print(" " * (has_begun and words[0].spaced) + as_text(words), end="", flush=True)
        else:
            print(_FORMATS[config.format]("-", "stdin", words), end="", flush=True)
        has_begun = True
    if config.format == "text":
        print()
