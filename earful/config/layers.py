"""The layers of a run's settings: its defaults, and above them the user's config files and flags."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from earful.config.components import Choices
from earful.config.files import Owners, Table, key_of, read_toml
from earful.config.icefall import IcefallFlags, translate
from earful.config.plugins import load_plugin
from earful.config.run import RunConfig, Sections, all_sections, sections, usual_folder
from earful.config.tags import PRESET_FOLDER, choose, known_tags, preset_values, select
from earful.errors import UserError
from earful.models.adaptation import AdaptationConfig
from earful.settings import Values

FAST_PRESET = "base-fast"  # A config file that ships with Earful, and builds on a preset.
_FAST_FILE = PRESET_FOLDER / f"{FAST_PRESET}.toml"
# The tags follow from these, so a table that set one would depend on itself.
_ONLY_AT_THE_TOP = {
    *("preset", "objective", "encoder", "plugin", "exp_dir", "init_from", "pretrained_dir"),
    *("teacher", "subset", "manifest_dir", "train_cuts", "causal"),
    *AdaptationConfig.rules(),
    *IcefallFlags.rules(),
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
        named = {name: value for file in files for name, value in file.values.items()} | given
        folder = usual_folder(Choices.from_values(named))  # A front end that a table chooses is not in it.
        return cls(choices, frozenset(tags), values | {"exp_dir": folder})

    def select(self, table: Table, *tags: str) -> Values:
        """The table's settings for this run. `tags` are true of it besides its own."""
        return select(table, self.choices, [*self.tags, *tags])

    @property
    def run(self) -> RunConfig:
        return RunConfig.from_values(self.values)


@dataclass(frozen=True)
class UserSettings:
    """What a command gives, in Earful's own spelling."""

    files: list[Table]
    flags: Values
    wants_masks: bool  # icefall's --enable-spec-aug 1

    @classmethod
    def read(cls, flags: Values) -> Self:
        flags = with_shipped_config(flags)
        files = [read_config(path) for path in flags.get("config", ())]
        in_files = {name: value for file in files for name, value in file.values.items()}
        own = translate({name: value for name, value in flags.items() if name != "config"}, in_files)
        layers = [*(file.values for file in files), flags]
        plugins = [plugin for layer in layers for plugin in layer.get("plugin", ())]
        if plugins:  # All of them are loaded, so none overrides another.
            own["plugin"] = list(dict.fromkeys(plugins))
        return cls(files, own, bool((in_files | flags).get("enable_spec_aug")))

    @property
    def unconditional(self) -> Values:
        """The keys above the files' tables, and the flags. The run's tags follow from these."""
        return {name: value for file in self.files for name, value in file.values.items()} | self.flags

    def from_files(self, defaults: Defaults) -> Values:
        """With the tables that apply to the run."""
        values = {name: value for file in self.files for name, value in defaults.select(file).items()}
        return {name: value for name, value in values.items() if name not in IcefallFlags.rules()}


def with_shipped_config(flags: Values) -> Values:
    """--preset base-fast stands for a config file. It overrides the user's own, as any flag does."""
    if flags.get("preset") != FAST_PRESET:
        return flags
    files = [*flags.get("config", ()), _FAST_FILE]
    return {name: value for name, value in flags.items() if name != "preset"} | {"config": files}


def owners() -> Owners:
    declaring: Sections = [*all_sections(), IcefallFlags]
    return {name: section for section in declaring for name in section.rules()}


def read_config(path: Path) -> Table:
    """Its plug-ins are loaded first, as they may declare some of its keys."""
    table = read_toml(path)
    if table.values.get("preset") == FAST_PRESET:
        own = {name: value for name, value in table.values.items() if name != "preset"}
        table = Table(read_toml(_FAST_FILE).values | own, table.tables)
    plugins = Table({"plugin": table.values.get("plugin", [])}, {}).parsed(owners(), (), path)
    for plugin in plugins.values["plugin"]:
        load_plugin(plugin)
    table = table.parsed(owners(), known_tags(), path)
    misplaced = table.names_in_tables() & _ONLY_AT_THE_TOP
    if misplaced:
        key = key_of(min(misplaced))
        raise UserError(f"{path} sets {key} in a table. Move it above the file's first table.")
    return table
