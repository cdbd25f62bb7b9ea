from earful.build import Choices
from earful.cli.flags import Parser
from earful.pretraining.job import pretrain
from earful.pretraining.settings import all_sections, defaults, sections

_DESCRIPTION = (
    "Pretrain a speech encoder. The same command again resumes. This help shows the flags and defaults of "
    "the chosen components and preset: try `--objective wav2vec2 --preset small --help`."
)


def run(arguments: list[str]) -> None:
    # The choices decide which flags the help lists, and their defaults.
    parser = Parser("pretrain", _DESCRIPTION, add_help=False)
    parser.add_settings([Choices], {})
    default = defaults(vars(parser.parse_known_args(arguments)[0]))

    parser = Parser("pretrain", _DESCRIPTION)
    parser.usage = "earful pretrain [FLAGS]"
    # Other components' flags are parsed too, so that their refusal can say what they need.
    parser.add_settings(sections(default) if {"-h", "--help"} & set(arguments) else all_sections(), default)
    pretrain(parser.given(arguments))
