"""`earful COMMAND`. A command's module is imported only when it runs, so `earful --help` is instant."""

import atexit
import gc
import importlib
import sys
from collections.abc import Sequence

from earful import __version__
from earful.errors import UserError, suggestion, without_tracebacks
from earful.runtime.environment import configure_torch

COMMANDS = {
    "prepare": "check a corpus and write its manifests",
    "label": "make HuBERT's frame labels with k-means",
    "pretrain": "pretrain HuBERT, wav2vec 2.0 or one of their successors",
    "probe": "measure what each layer of a frozen model knows",
    "bpe": "train a sentencepiece model on the transcripts",
    "finetune": "train a recogniser, with CTC or a transducer",
    "average": "write the average of some checkpoints",
    "lm": "build a language model from text",
    "decode": "measure a recogniser's word error rate",
    "transcribe": "print the words in audio files, their times, or subtitles",
    "align": "time given transcripts, and find the wrong ones",
    "import": "take a model from transformers, fairseq or icefall",
    "export": "write a model for transformers or ONNX",
    "extract": "write features or cluster ids",
    "report": "show how runs are going, or what a corpus holds, on one HTML page",
    "bench": "measure what a pretraining run will cost on this device",
}


def main(arguments: Sequence[str] | None = None) -> None:
    with without_tracebacks():
        _dispatch(list(sys.argv[1:] if arguments is None else arguments))


def _dispatch(arguments: list[str]) -> None:
    command = arguments[0] if arguments else "--help"
    if command in ("-h", "--help"):
        print("usage: earful COMMAND [FLAGS]\n\nSelf-supervised speech pretraining.\n\ncommands:")
        print("\n".join(f"  {name:<12}{summary}" for name, summary in COMMANDS.items()))
        print("\n`earful COMMAND --help` lists a command's flags.")
    elif command == "--version":
        print(f"earful {__version__}")
    elif command in COMMANDS:
        from earful.runtime.console import log_to_console

        configure_torch()
        atexit.register(gc.freeze)  # A last collection would walk all of torch's objects, for over a second.
        log_to_console()
        importlib.import_module(f"earful.cli.{command}").run(arguments[1:])
    else:
        raise UserError(f"There is no command {command}.{suggestion(command, COMMANDS)} See `earful --help`.")
