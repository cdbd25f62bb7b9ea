from earful.cli.training import parse_training_flags
from earful.config.components import RECOGNITION
from earful.tasks.resolution import resolve
from earful.tasks.train import train


def run(arguments: list[str]) -> None:
    purpose = "Train a speech recogniser. The same command again resumes."
    example = "--pretrained-dir exp/a --manifest-dir data/manifests --exp-dir exp/a-ctc"
    train(resolve(parse_training_flags("finetune", purpose, example, arguments, {"objective": RECOGNITION})))
