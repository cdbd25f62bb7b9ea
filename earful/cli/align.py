from pathlib import Path

from earful.cli.flags import Parser
from earful.inference import InferenceConfig
from earful.tasks.align import AlignConfig, align


def run(arguments: list[str]) -> None:
    parser = Parser(
        "align",
        "Write the times of a manifest's words and how well they fit, or cut its long recordings into clips.",
    )
    parser.add_argument("model", type=Path, metavar="MODEL", help="a recogniser with a CTC head")
    parser.add_settings([AlignConfig, InferenceConfig])
    given = parser.given(arguments)
    align(given["model"], AlignConfig.from_flags(given), InferenceConfig.from_flags(given))
