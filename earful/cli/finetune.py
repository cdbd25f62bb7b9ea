from earful.build import RECOGNITION
from earful.cli.training import run_training


def run(arguments: list[str]) -> None:
    run_training("finetune", "Train a speech recogniser.", arguments, {"objective": RECOGNITION})
