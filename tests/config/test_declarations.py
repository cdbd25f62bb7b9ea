"""Mistakes in declaring a setting or a default fail the import."""

import re
import shutil
import subprocess
import sys
from dataclasses import dataclass

import pytest
from kit import ROOT

from earful.config.checks import check_defaults, check_names
from earful.config.components import COMPONENTS, Choices, Component
from earful.config.run import Run, sections
from earful.config.situation import Situation
from earful.data.plan import CropConfig
from earful.defaults import when
from earful.settings import Settings, setting


def declaring(name, kind, **rules):
    field = setting(None, "", **rules)
    return dataclass(frozen=True)(type("New", (Settings,), {"__annotations__": {name: kind}, name: field}))


@pytest.mark.parametrize(
    ("kind", "section", "message"),
    [
        ("objective", declaring("max_duration", float), "CropConfig and New both declare --max-duration"),
        ("objective", declaring("dropout", float), "TransformerConfig and New"),
        ("objective", declaring("final_dim", str), "HubertConfig and New"),
        ("encoder", declaring("weights", float, alias="--loss-weights"), "--loss-weights"),
    ],
)
def test_a_name_that_is_taken_is_refused(monkeypatch, kind, section, message):
    monkeypatch.setitem(COMPONENTS[kind], "new", Component(section))
    with pytest.raises(TypeError, match=message):
        check_names([CropConfig])


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        (when("tiny", mask_porb=0.5), "Did you mean mask_prob?"),
        (when("tiny zipfromer"), "Did you mean zipformer?"),
        (when("tiny small"), "can never hold"),
        (when("hubert", num_negatives=5), "no such run has a setting num_negatives"),
        (when("").unless_typed("lrr"), "setting lrr"),
        (when("", max_duration=-1.0), "must be at least"),
    ],
)
def test_a_default_that_could_not_take_effect_is_refused(entry, message):
    check_defaults([when("tiny|small wav2vec2", num_negatives=5, max_duration=1.0)], [CropConfig])
    with pytest.raises(ValueError, match=re.escape(message)):
        check_defaults([entry], [CropConfig])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            "    pred_masked_weight:",
            '    num_buckets: int = setting(320, "")\n    pred_masked_weight:',
            "both",
        ),
        ("logit_temp=1.0", "logit_temperature=1.0", "no such run has a setting"),
    ],
)
def test_the_checks_run_at_import(tmp_path, old, new, message):
    file = shutil.copytree(ROOT / "earful", tmp_path / "earful") / "objectives/hubert.py"
    file.write_text(file.read_text().replace(old, new))
    command = [sys.executable, "-c", "import earful.config.run"]
    assert message in subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stderr


@pytest.mark.parametrize("objective", COMPONENTS["objective"])
@pytest.mark.parametrize("preset", Choices.rules()["preset"].choices)
def test_a_run_has_the_parts_that_its_help_lists_and_survives_storage(preset, objective):
    run = Run.by_default(Situation.of({"preset": preset, "objective": objective}))
    assert set(map(type, run.parts())) == set(sections(run.model.choices))
    assert Run.from_values(run.to_values()) == run


def test_the_flat_form_stays_where_flags_are_parsed_or_files_stored():
    flat = re.compile(r'import .*\bValues\b|\["settings"\]')
    users = {
        str(path.relative_to(ROOT / "earful"))
        for path in ROOT.glob("earful/**/*.py")
        if flat.search(path.read_text())
    }
    parsing = (
        "config.py cli/flags.py cli/training.py build/situation.py train/resolution.py train/derivation.py"
    )
    storage = "build/model.py build/run.py train/inheritance.py train/job.py decoding/results.py"
    storage += " experiment/portable.py"
    foreign = "interop/foreign.py interop/fairseq.py interop/fairseq_data2vec.py interop/hf_import.py"
    assert users <= {*parsing.split(), *storage.split(), *foreign.split()}
