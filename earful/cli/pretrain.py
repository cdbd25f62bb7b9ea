from earful.cli.training import parse_training_flags
from earful.tasks.resolution import resolve
from earful.tasks.train import train


def run(arguments: list[str]) -> None:
    purpose = "Pretrain a speech encoder. The same command again resumes."
    example = "--preset small --objective wav2vec2 --manifest-dir data/manifests --exp-dir exp/a"
    train(resolve(parse_training_flags("pretrain", purpose, example, arguments, {})))
