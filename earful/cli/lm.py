from pathlib import Path

from earful.cli.flags import Parser
from earful.tasks.lm import LmConfig, train_lm


def run(arguments: list[str]) -> None:
    parser = Parser("lm", "Build a Kneser-Ney language model, for the --lm of decode and transcribe.")
    parser.add_argument(
        "texts", nargs="+", type=Path, metavar="TEXT", help="a sentence on each line, a table, or a manifest"
    )
    parser.add_settings([LmConfig])
    given = parser.given(arguments)
    train_lm(given["texts"], LmConfig.from_flags(given))
