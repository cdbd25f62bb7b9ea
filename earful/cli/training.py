"""The flags that `earful pretrain`, `finetune` and `bench` share."""

import argparse
import textwrap
from collections.abc import Collection, Sequence
from pathlib import Path

from earful.cli.flags import Parser
from earful.config.components import RECOGNITION, Choices
from earful.config.finetuning import FinetuningConfig
from earful.config.icefall import IcefallFlags
from earful.config.layers import Defaults, read_config, with_shipped_config
from earful.config.run import all_sections, sections
from earful.errors import UserError
from earful.runtime.launch import silence_other_ranks
from earful.settings import Settings, Values

# What most runs need. Of the two learning rates, a run has one.
_COMMON = {"preset", "manifest_dir", "exp_dir", "world_size", "max_duration", "max_updates", "lr", "base_lr"}
_FOR_PRETRAINING = {"objective", "encoder", "label_dir", "init_from", "teacher"}
_FOR_FINETUNING = {"pretrained_dir", "bpe_model", "total_updates", "use_transducer"}


def parse_training_flags(
    command: str,
    purpose: str,
    example: str,
    arguments: list[str],
    fixed: Values,
    own: Sequence[type[Settings]] = (),
    without: Collection[str] = (),
) -> Values:
    """`fixed` holds the settings that the command decides, and that are no flags of it."""
    silence_other_ranks()
    defaults = _defaults_for_help(command, arguments, fixed)
    parser = _parser(command, f"{purpose}\n\nexample:\n  earful {command} {example}", add_help=True)
    shown = None
    if "--help-all" not in arguments:
        shown = _COMMON | (_FOR_FINETUNING if defaults.choices.finetunes else _FOR_PRETRAINING)
        shown |= {name for section in own for name in section.rules()}
        parser.epilog = textwrap.fill(
            "--help-all shows every flag. Both show the flags and defaults of the preset and the components "
            "that you choose, as in `--preset small --encoder zipformer --help-all`."
        )
    left_out = {*fixed, *without}
    parser.add_settings([*own, *sections(defaults.choices), IcefallFlags], defaults.values, left_out, shown)
    # Other components' flags are parsed too, so that their refusal can say what they need.
    parser.add_settings(all_sections(), without=left_out, shown=())
    return parser.given(arguments) | fixed


def _parser(command: str, description: str, add_help: bool) -> Parser:
    parser = Parser(command, description, add_help)
    parser.usage = f"earful {command} [FLAGS]"
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument(
        "--config",
        type=Path,
        action="append",
        metavar="FILE.toml",
        help="settings from a file, such as another run's config.toml; flags override them",
    )
    return parser


def _defaults_for_help(command: str, arguments: list[str], fixed: Values) -> Defaults:
    """This also loads the plug-ins, whose flags must be known before the rest is parsed."""
    parser = _parser(command, "", add_help=False)
    parser.add_settings([Choices, FinetuningConfig], without=fixed)
    flags = with_shipped_config(vars(parser.parse_known_args(arguments)[0]))
    chosen = Values()
    for path in flags.get("config", ()):
        chosen |= read_config(path).values
        if fixed and chosen.get("objective", RECOGNITION) != RECOGNITION:
            raise UserError(f"{path} has the objective {chosen['objective']}. Give it to `earful pretrain`.")
    chosen |= flags | fixed
    if chosen.get("objective") == RECOGNITION and not fixed:
        raise UserError(f"--objective {RECOGNITION} is not pretraining. Use `earful finetune`.")
    return Defaults.of(chosen)
