"""The flags that `earful pretrain` and `earful finetune` share."""

from earful.build import RECOGNITION, Choices
from earful.cli.flags import Parser
from earful.config import Values
from earful.errors import UserError
from earful.job.finetuning import FinetuningConfig
from earful.job.run import train
from earful.job.settings import all_sections, defaults, sections


def run_training(command: str, purpose: str, arguments: list[str], fixed: Values) -> None:
    """`fixed` holds the settings that the command decides, and that are no flags of it."""
    description = (
        f"{purpose} The same command again resumes. This help shows the flags and defaults of the chosen "
        "components and preset: try `--encoder zipformer --preset small --help`."
    )
    parser = Parser(command, description, add_help=False)
    parser.add_settings([Choices, FinetuningConfig], without=fixed)
    default = defaults(vars(parser.parse_known_args(arguments)[0]) | fixed)

    if default["objective"] == RECOGNITION and not fixed:
        raise UserError(f"--objective {RECOGNITION} is not pretraining. Use `earful finetune`.")

    parser = Parser(command, description)
    parser.usage = f"earful {command} [FLAGS]"
    # Other components' flags are parsed too, so that their refusal can say what they need.
    shown = sections if {"-h", "--help"} & set(arguments) else all_sections
    parser.add_settings(shown(default), default, without=fixed)
    train(parser.given(arguments) | fixed)
