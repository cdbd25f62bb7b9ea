from earful.cli.training import parse_training_flags
from earful.job.run import train


def run(arguments: list[str]) -> None:
    purpose = "Pretrain a speech encoder. The same command again resumes."
    train(parse_training_flags("pretrain", purpose, arguments, {}))
