"""Each setting has one name and one home."""

from dataclasses import dataclass

import pytest

from earful import UserError
from earful.config.components import COMPONENTS, PRESETS
from earful.config.layers import Defaults
from earful.config.plugins import refuse_taken_flags
from earful.config.run import COMMON_SECTIONS, RunConfig, sections
from earful.settings import Settings, setting


def declaring(name, kind, **rules):
    field = setting(None, "", **rules)
    return dataclass(frozen=True)(type("New", (Settings,), {"__annotations__": {name: kind}, name: field}))


@pytest.mark.parametrize(
    ("name", "kind"), [("max_duration", float), ("dropout", float), ("final_dim", str), ("shuffle", bool)]
)
def test_a_name_that_is_taken_is_refused(name, kind):
    with pytest.raises(UserError, match=name.replace("_", "-")):
        refuse_taken_flags("objective", declaring(name, kind))


def test_no_two_parts_of_earful_declare_one_name():
    for kind, table in COMPONENTS.items():
        for component in table.values():
            refuse_taken_flags(kind, component.settings)
    declared = {(name, rules) for section in COMMON_SECTIONS for name, rules in section.rules().items()}
    assert len(declared) == len(dict(declared))


@pytest.mark.parametrize("objective", COMPONENTS["objective"])
@pytest.mark.parametrize("preset", PRESETS)
def test_a_run_has_the_parts_that_its_help_lists_and_survives_storage(preset, objective):
    run = Defaults.of({"preset": preset, "objective": objective}).run
    assert set(map(type, run.parts())) == set(sections(run.model.choices))
    assert RunConfig.from_values(run.to_values()) == run
