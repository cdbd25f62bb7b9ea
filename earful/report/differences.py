"""The settings in which runs differ."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from earful.config.files import read_toml
from earful.errors import UserError
from earful.experiment.checkpoint import read_checkpoint
from earful.experiment.folder import CONFIG, LAST
from earful.experiment.portable import without_folders
from earful.settings import AUTO, Values, flag, plain, spell

logger = logging.getLogger(__name__)

# These say where a run lies, or how it was last started.
_NOT_COMPARED = ("exp_dir", "start_epoch", "start_batch", "nominal_max_duration")


def read_settings(folder: Path) -> Values | None:
    """From the run's config.toml, and from its checkpoint where that has auto or nothing."""
    settings: Values = {}
    with suppress(UserError):
        settings |= read_checkpoint(folder / LAST, verify=False)["settings"]
    try:
        config = read_toml(folder / CONFIG).values if (folder / CONFIG).exists() else {}
    except UserError as error:
        logger.warning("%s", error)
        config = {}
    settings |= {name: value for name, value in config.items() if value != AUTO or name not in settings}
    return settings or None


def differences(runs: Sequence[Values | None]) -> dict[str, list[str]]:
    """For each flag that has several values, each run's, or an empty text if the run lacks that flag.

    So another objective or encoder is one difference, and not one for each of its settings.
    """
    known = [settings or {} for settings in runs]
    found = {}
    for name in dict.fromkeys(name for settings in known for name in settings):
        values = [_comparable(settings[name]) if name in settings else "" for settings in known]
        if name != "keep_signs":  # It is the only text that may begin with / and be no path.
            values = _without_absolute_paths(values)
        present = [value for value in values if value != ""]
        if name not in _NOT_COMPARED and any(value != present[0] for value in present):
            found[flag(name)] = ["" if value == "" else spell(value) for value in values]
    return found


def _comparable(value: object) -> object:
    """TOML has "none" where a checkpoint has no value."""
    return "none" if spell(value) == "none" else plain(value)


def _without_absolute_paths(values: list[object]) -> list[object]:
    """People pass the report on. Different paths that then look alike are numbered."""
    result = []
    for value in values:
        short = _shortened(value)
        alike = list(
            dict.fromkeys(spell(each) for each in values if each != short and _shortened(each) == short)
        )
        if value != short and len(alike) > 1:
            short = f"{spell(short)} (path {alike.index(spell(value)) + 1})"
        result.append(short)
    return result


def _shortened(value: object) -> object:
    """Any text may be a path, since a plug-in can add settings."""
    if isinstance(value, list):
        return [_shortened(item) for item in value]
    return without_folders(value) if isinstance(value, str) else value
