"""The layers below the flags: a run's defaults, and the user's config files."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from earful.config.components import Choices
from earful.config.files import Owners, Table, read_toml
from earful.config.icefall import IcefallFlags
from earful.config.plugins import load_plugin
from earful.config.run import Run, Sections, all_sections, sections, usual_folder
from earful.config.tags import choose, known_tags, preset_values, select
from earful.errors import UserError
from earful.settings import Values, flag

# The tags follow from these, so a table that set one would depend on itself.
_ONLY_AT_THE_TOP = {
    *("preset", "objective", "encoder", "frontend", "plugin", "exp_dir", "init_from", "pretrained_dir"),
    *("subset", "manifest_dir", "train_cuts", *IcefallFlags.rules()),
}


@dataclass(frozen=True)
class Defaults:
    """What a run is without the settings that its user gives."""

    choices: Choices  # These include the user's.
    tags: frozenset[str]
    values: Values

    @classmethod
    def of(
        cls,
        given: Values,
        derived: Collection[str] = (),
        files: Sequence[Table] = (),
        begun: Choices | None = None,
    ) -> Self:
        """The arguments are those of `choose`."""
        choices, tags = choose(given, derived, files, begun)
        values = preset_values(choices, tags, sections(choices))
        return cls(choices, frozenset(tags), values | {"exp_dir": usual_folder(choices)})

    def select(self, table: Table, *tags: str) -> Values:
        """The table's settings for this run. `tags` are true of it besides its own."""
        return select(table, self.choices, [*self.tags, *tags])

    @property
    def run(self) -> Run:
        return Run.from_values(self.values)


def owners() -> Owners:
    declaring: Sections = [*all_sections(), IcefallFlags]
    return {name: section for section in declaring for name in section.rules()}


def read_config(path: Path) -> Table:
    """Its plug-ins are loaded first, as they may declare some of its keys."""
    table = read_toml(path)
    plugins = Table({"plugin": table.values.get("plugin", [])}, {}).parsed(owners(), (), path)
    for plugin in plugins.values["plugin"]:
        load_plugin(plugin)
    table = table.parsed(owners(), known_tags(), path)
    for name in sorted(table.names_in_tables() & _ONLY_AT_THE_TOP):
        raise UserError(f"{path} sets {flag(name)[2:]} in a table. Move it above the file's first table.")
    return table
