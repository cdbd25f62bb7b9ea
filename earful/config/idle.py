"""A setting is idle if it would have no effect. It is refused, unless it equals its default."""

import logging
from types import SimpleNamespace

from earful.config.components import COMPONENTS, RECOGNITION, Choices
from earful.config.files import key_of
from earful.config.icefall import GIVEN_BY_HABIT
from earful.config.run import sections
from earful.errors import UserError
from earful.settings import Values, flag, refuse_idle, same

logger = logging.getLogger(__name__)


def drop_or_refuse_idle(defaults: Values, from_files: Values, flags: Values) -> Values:
    """The settings of the files and the flags, less the files' that a flag has made idle."""
    given = from_files | flags
    final = defaults | given
    files_first = defaults | flags | from_files  # The run as it would be if the files overrode the flags.
    present = _present(final)
    replaced = _present(files_first) - present  # Of a component that a file chose, and a flag replaced.
    idle_in_files = _needs_of_idle(files_first, from_files).keys() - replaced
    for name, need in _needs_of_idle(final, given).items():
        is_default = name in defaults and same(given[name], defaults[name])
        # A copy of a preset has keys of several components. A flag of an absent one is always a mistake.
        if is_default and (name in present or name not in flags):
            continue
        if name not in flags and name not in idle_in_files:
            del given[name]
        elif name not in flags:
            raise UserError(
                f"{key_of(name)} in the config file has no effect here: it needs {need}. Take it out."
            )
        elif name in GIVEN_BY_HABIT:
            logger.warning("%s has no effect here: it needs %s.", flag(name), need)
            del given[name]
        else:
            refuse_idle(name, need)
    return given


def _present(values: Values) -> set[str]:
    return {name for section in sections(Choices.from_values(values)) for name in section.rules()}


def _needs_of_idle(values: Values, given: Values) -> dict[str, str]:
    """For each idle setting of those `given`, what it needs."""
    choices = Choices.from_values(values)
    rules = {name: rules for section in sections(choices) for name, rules in section.rules().items()}
    fields = {name: value for section in sections(choices) for name, value in section.defaults().items()}
    everything = SimpleNamespace(**(fields | values))
    lacking = {name: _choices_that_have(name, choices) for name in given if name not in rules}
    for name in given:
        if name in rules and rules[name].is_idle(everything):
            lacking[name] = rules[name].lacking
    return lacking


def _choices_that_have(name: str, choices: Choices) -> str:
    """The choices under which a setting exists."""
    homes = [
        f"{flag(kind)} {choice}"
        for kind, table in COMPONENTS.items()
        for choice, (section, _) in table.items()
        if name in section.rules()
        and choice != RECOGNITION
        and not (choices.finetunes and kind == "objective")
    ]
    return " or ".join(homes) or ("`earful pretrain`" if choices.finetunes else "`earful finetune`")
