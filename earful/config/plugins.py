"""--plugin: a user's own objective, encoder or front end. No file that Earful opens is ever run by itself."""

import importlib
import importlib.util
import sys
from functools import partial
from importlib.metadata import entry_points
from pathlib import Path

from earful.config.components import COMPONENTS, PRESETS, Component
from earful.config.icefall import IcefallFlags
from earful.config.run import COMMON_SECTIONS
from earful.errors import UserError
from earful.models.backbone import Encoder, Frontend
from earful.objective import Objective
from earful.runtime.launch import RANK_SETUP
from earful.settings import Settings, flag

ENTRY_POINT_GROUP = "earful.plugins"
_registered: dict[str, set[tuple[str, str]]] = {}  # By plug-in, the kind and the name of each component.


def load_plugin(plugin: str | Path) -> set[tuple[str, str]]:
    """Run a Python file, an installed entry point or a module, once. Returns what it has registered."""
    is_file = str(plugin).endswith(".py")
    name = str(Path(plugin).resolve() if is_file else plugin)
    if name not in _registered:
        before = _components()
        if is_file:
            _run_file(Path(plugin))
        else:
            _import(name)
        _registered[name] = _components() - before
        RANK_SETUP.append(partial(load_plugin, name))
    return _registered[name]


def _components() -> set[tuple[str, str]]:
    return {(kind, name) for kind, table in COMPONENTS.items() for name in table}


def _run_file(path: Path) -> None:
    if not path.is_file():
        raise UserError(f"--plugin {path} does not exist. Check the path.")
    # Each rank loads the plug-ins in this order, so pickled settings find their classes under this name.
    name = f"earful_plugin_{len(_registered)}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[name])


def _import(name: str) -> None:
    for entry_point in entry_points(group=ENTRY_POINT_GROUP, name=name):
        if callable(loaded := entry_point.load()):
            loaded()
        return
    try:
        importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):  # The plug-in is there, and lacks something.
            raise
        raise UserError(
            f"--plugin {name} is neither an installed module nor an entry point in {ENTRY_POINT_GROUP}. "
            "Install it, or name its .py file."
        ) from None


def register_objective(name: str, objective: type[Objective], settings: type[Settings]) -> None:
    """Offer `--objective name`. It is built as `objective(settings, backbone)`."""
    _register("objective", name, Component(settings, objective), Objective)


def register_encoder(name: str, encoder: type[Encoder], settings: type[Settings]) -> None:
    """Offer `--encoder name`. It is built as `encoder(settings)`."""
    _register("encoder", name, Component(settings, encoder), Encoder)


def register_frontend(name: str, frontend: type[Frontend], settings: type[Settings]) -> None:
    """Offer `--frontend name`. It is built as `frontend(settings, the encoder's input width)`."""
    _register("frontend", name, Component(settings, frontend), Frontend)


def _register(kind: str, name: str, component: Component, base: type) -> None:
    for given, wanted in ((component.make, base), (component.settings, Settings)):
        if not (isinstance(given, type) and issubclass(given, wanted)):
            raise UserError(f"The {kind} {name} needs a subclass of earful.{wanted.__name__}, not {given!r}.")
    if name in PRESETS or any(name in table for table in COMPONENTS.values()):
        raise UserError(f"The name {name} is taken. Give the plug-in's {kind} another.")
    if any(other.settings is component.settings for table in COMPONENTS.values() for other in table.values()):
        raise UserError(f"The {kind} {name} needs its own settings: subclass {component.settings.__name__}.")
    refuse_taken_flags(kind, component.settings)
    COMPONENTS[kind][name] = component


def refuse_taken_flags(kind: str, section: type[Settings]) -> None:
    """Flags and checkpoints have one name for each setting, so no two parts of a run may declare the same.

    Components of one kind never meet in a run. They may share a name, for values of the same type.
    """
    others: list[tuple[str, type[Settings]]] = [("", IcefallFlags)]
    others += [("", other) for other in COMMON_SECTIONS]
    others += [(its_kind, each.settings) for its_kind, table in COMPONENTS.items() for each in table.values()]
    for other_kind, other in others:
        for name in section.rules().keys() & other.rules().keys():
            inherited = section.rules()[name] is other.rules()[name]
            if not inherited and (kind, section.kind(name)) != (other_kind, other.kind(name)):
                raise UserError(
                    f"{section.__name__} and {other.__name__} both declare {flag(name)}. Rename the former's."
                )
