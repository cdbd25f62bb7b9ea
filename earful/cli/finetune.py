from earful.build import RECOGNITION
from earful.cli.training import parse_training_flags
from earful.job.run import train


def run(arguments: list[str]) -> None:
    purpose = "Train a speech recogniser. The same command again resumes."
    train(parse_training_flags("finetune", purpose, arguments, {"objective": RECOGNITION}))
