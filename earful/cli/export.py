from pathlib import Path

from earful.cli.flags import Parser
from earful.tasks.export import ExportConfig, export


def run(arguments: list[str]) -> None:
    parser = Parser(
        "export",
        "Write a model for transformers, ONNX or sherpa-onnx, and check that its outputs are the same.",
    )
    parser.add_argument("checkpoint", type=Path, metavar="CHECKPOINT")
    parser.add_argument("out", type=Path, metavar="OUT", help="the folder or file to write")
    parser.add_settings([ExportConfig])
    given = parser.given(arguments)
    export(given["checkpoint"], given["out"], ExportConfig.from_flags(given))
