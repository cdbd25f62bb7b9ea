"""The flags that `earful pretrain`, `finetune` and `bench` share."""

from collections.abc import Collection, Sequence

from earful.cli.flags import Parser
from earful.config.components import RECOGNITION, Choices
from earful.config.run import ALL_SECTIONS, Run, sections
from earful.config.situation import Situation
from earful.errors import UserError
from earful.objectives.recognition.defaults import FinetuningConfig
from earful.runtime.launch import silence_other_ranks
from earful.settings import Settings, Values


def parse_training_flags(
    command: str,
    purpose: str,
    arguments: list[str],
    fixed: Values,
    own: Sequence[type[Settings]] = (),
    without: Collection[str] = (),
) -> Values:
    """`fixed` holds the settings that the command decides, and that are no flags of it."""
    silence_other_ranks()
    description = (
        f"{purpose} This help shows the flags and defaults of the chosen "
        "components and preset: try `--encoder zipformer --preset small --help`."
    )
    parser = Parser(command, description, add_help=False)
    parser.add_settings([Choices, FinetuningConfig], without=fixed)
    default = Run.by_default(Situation.of(vars(parser.parse_known_args(arguments)[0]) | fixed))

    if default.finetuning and not fixed:
        raise UserError(f"--objective {RECOGNITION} is not pretraining. Use `earful finetune`.")

    parser = Parser(command, description)
    parser.usage = f"earful {command} [FLAGS]"
    # Other components' flags are parsed too, so that their refusal can say what they need.
    others = [] if {"-h", "--help"} & set(arguments) else ALL_SECTIONS
    parser.add_settings(
        [*own, *sections(default.model.choices), *others], default.to_values(), without={*fixed, *without}
    )
    return parser.given(arguments) | fixed
