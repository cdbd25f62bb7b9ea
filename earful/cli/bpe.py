from earful.cli.flags import Parser
from earful.tasks.bpe import BpeConfig, train_bpe


def run(arguments: list[str]) -> None:
    parser = Parser("bpe", "Train a sentencepiece BPE model on the training transcripts.")
    parser.add_settings([BpeConfig])
    train_bpe(BpeConfig.from_flags(parser.given(arguments)))
