from pathlib import Path

from earful.cli.flags import Parser
from earful.inference import InferenceConfig
from earful.tasks.probe import ProbeConfig, probe


def run(arguments: list[str]) -> None:
    parser = Parser("probe", "Measure every layer of frozen models, with whatever the cuts allow.")
    parser.add_argument("models", nargs="+", type=Path, metavar="MODEL")
    parser.add_settings([ProbeConfig, InferenceConfig])
    given = parser.given(arguments)
    probe(given["models"], ProbeConfig.from_flags(given), InferenceConfig.from_flags(given))
