"""Settings in TOML files: the presets, --config, and the config.toml that each run writes."""

import tomllib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from earful.errors import UserError, suggestion
from earful.settings import Settings, Values
from earful.text.files import TextReader

VERSIONS = "versions"  # A table for the record, which sets nothing.
Owners = Mapping[str, type[Settings]]  # By a setting's name, a class that declares it.


@dataclass(frozen=True)
class Table:
    """Some settings, and the tables of those that hold only for runs with a certain tag."""

    values: Values
    tables: dict[str, "Table"]

    def parsed(self, owners: Owners, tags: Collection[str], path: Path) -> "Table":
        """With the values that flags would give. Refuses unknown keys, and tables of unknown `tags`."""
        values = Values()
        for name, value in self.values.items():
            if name not in owners:
                nearest = suggestion(key_of(name), map(key_of, owners))
                raise UserError(f"{path} has the key {key_of(name)}, which is no flag.{nearest}")
            try:
                values[name] = owners[name].parse(name, value)
            except ValueError as error:
                raise UserError(f"{path}, {key_of(name)}: {error}.") from None
        for tag in self.tables:
            if tag not in tags:
                raise UserError(f"{path} has a table [{tag}], which no run has.{suggestion(tag, tags)}")
        return Table(values, {tag: table.parsed(owners, tags, path) for tag, table in self.tables.items()})

    def values_for(self, tags: Collection[str]) -> Values:
        """A table overrides what stands above it."""
        values = dict(self.values)
        for tag, table in self.tables.items():
            if tag in tags:
                values |= table.values_for(tags)
        return values

    def names_in_tables(self) -> set[str]:
        return {name for table in self.tables.values() for name in (*table.values, *table.names_in_tables())}


def read_toml(path: Path) -> Table:
    if not path.is_file():
        raise UserError(f"The config file {path} does not exist. Check the path.")
    try:
        content = tomllib.loads("\n".join(line for _, line in TextReader().lines(path)))
    except tomllib.TOMLDecodeError as error:
        remedy = 'Write one key = value on each line, with text in "quotes".'
        raise UserError(f"{path} is not TOML: {error}. {remedy}") from None
    content.pop(VERSIONS, None)
    return _as_table(content, path)


def _as_table(content: Mapping[str, Any], path: Path) -> Table:
    table = Table({}, {})
    for key, value in content.items():
        name = key.removeprefix("--").replace("-", "_")
        if isinstance(value, dict):
            table.tables[key] = _as_table(value, path)
        elif name in table.values:
            raise UserError(f"{path} sets {key} twice, in two spellings. Keep one.")
        else:
            table.values[name] = value
    return table


def key_of(name: str) -> str:
    """A setting's name as a file spells it."""
    return name.replace("_", "-")


def as_toml(sections: Mapping[str, Values], versions: Mapping[str, str]) -> str:
    """`sections` holds the settings under their headings."""
    import tomli_w  # Deferred: a bare GPU machine lacks it.

    parts = []
    for heading, values in sections.items():
        keys = {key_of(name): "none" if value is None else value for name, value in values.items()}
        parts.append(f"# {heading}\n{tomli_w.dumps(keys)}")
    return "\n".join([*parts, tomli_w.dumps({VERSIONS: versions})])
