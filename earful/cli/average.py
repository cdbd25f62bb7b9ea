from pathlib import Path

from earful.cli.flags import Parser
from earful.tasks.average import AverageConfig, WeightsConfig, average


def run(arguments: list[str]) -> None:
    parser = Parser("average", "Write the average of some checkpoints, or of a run's last epochs, as one.")
    parser.add_argument("checkpoints", nargs="*", type=Path, metavar="CHECKPOINT")
    parser.add_settings([WeightsConfig, AverageConfig], without=["checkpoint"])
    given = parser.given(arguments)
    files, of_a_run = given.get("checkpoints"), given.keys() & WeightsConfig.rules()
    if bool(files) == bool(of_a_run) or (of_a_run and not of_a_run >= {"exp_dir", "epoch"}):
        parser.error("Name either checkpoints, or --exp-dir with --epoch and --avg")
    average(files or WeightsConfig.from_flags(given), AverageConfig.from_flags(given))
