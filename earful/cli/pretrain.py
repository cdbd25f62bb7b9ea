from earful.cli.training import run_training


def run(arguments: list[str]) -> None:
    run_training("pretrain", "Pretrain a speech encoder.", arguments, {})
