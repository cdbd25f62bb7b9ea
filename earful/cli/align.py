from pathlib import Path

from earful.cli.flags import Parser
from earful.inference import InferenceConfig
from earful.tasks.align import AlignConfig, align


def run(arguments: list[str]) -> None:
    parser = Parser(
        "align", "Write the times of a manifest's words, and rank its cuts by how well their text fits."
    )
    parser.add_argument("model", type=Path, metavar="MODEL", help="a recogniser with a CTC head")
    parser.add_settings([AlignConfig, InferenceConfig])
    given = parser.given(arguments)
    align(given["model"], AlignConfig.from_flags(given), InferenceConfig.from_flags(given))
