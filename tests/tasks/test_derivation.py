"""The defaults follow from the model that a run begins with, and from its hours of audio."""

import pytest
from kit import write_cuts

from earful import UserError
from earful.experiment.checkpoint import write_checkpoint
from earful.tasks.resolution import resolve
from earful.text.vocabulary import Vocabulary


@pytest.fixture
def flags(tmp_path, exp):
    def with_hours(hours, **given):
        write_cuts(tmp_path, "talks/train", 10, seconds=360 * hours)
        return {"manifest_dir": tmp_path, "exp_dir": exp, **given}

    return with_hours


def chosen(given, *names):
    return tuple(map(resolve(given).run.to_values().get, names))


def begin(given, exp):
    checkpoint = resolve(given).to_checkpoint()
    exp.mkdir()
    write_checkpoint(exp / "last.pt", {"model": {}, "optimizer": {}, **checkpoint})


@pytest.mark.parametrize(
    ("preset", "hours", "more", "expected"),
    [
        ("base", 20, {}, (5e-5, 10_000, 1000)),
        ("large", 900, {}, (1e-5, 100_000, 10_000)),
        ("base", 20, {"total_updates": 50, "lr": 3e-5}, (3e-5, 50, 5)),
        ("tiny", 20, {}, (2e-4, 800, 100)),
    ],
)
def test_pretraining_goes_on_gently_with_the_models_objective(save, flags, preset, hours, more, expected):
    given = flags(hours, init_from=save(objective="wav2vec2", preset=preset), **more)
    assert chosen(given, "objective", "lr", "total_updates", "warmup_updates") == ("wav2vec2", *expected)


def test_flags_may_choose_another_objective(save, flags, tmp_path):
    given = flags(1, init_from=save(objective="wav2vec2"))
    assert chosen(given | {"objective": "dinosr"}, "objective", "lr") == ("dinosr", 5e-5)
    assert chosen(given | {"label_dir": tmp_path}, "objective") == ("hubert",)
    save(Vocabulary.of_characters(["DO"]), objective="recognition")
    with pytest.raises(UserError, match="Give --objective"):
        resolve(given)


@pytest.mark.parametrize(
    ("preset", "hours", "more", "expected"),
    [
        ("base", 0.9, {}, (5e-5, 13_000, 10_000)),
        ("base", 14, {}, (5e-5, 20_000, 10_000)),
        ("base", 500, {}, (3e-5, 80_000, 0)),
        ("large", 0.2, {}, (1e-4, 13_000, 10_000)),
        ("large", 2, {}, (3e-4, 13_000, 10_000)),
        ("base", 14, {"total_updates": 2000}, (5e-5, 2000, 1000)),
        ("base", 0.9, {"subset": "100h"}, (3e-5, 80_000, 0)),
    ],
)
def test_fine_tuning_goes_by_the_transcribed_hours(save, flags, preset, hours, more, expected):
    given = flags(hours, objective="recognition", pretrained_dir=save(preset=preset), **more)
    assert chosen(given, "lr", "total_updates", "freeze_finetune_updates") == expected


def test_a_recogniser_that_keeps_its_head_needs_less(save, flags):
    source = save(Vocabulary.of_characters(["DO"]), objective="recognition")
    given = flags(2, objective="recognition", pretrained_dir=source)
    assert chosen(given, "lr", "total_updates", "freeze_finetune_updates") == (1e-5, 5000, 0)
    assert chosen(given | {"new_head": True}, "lr", "total_updates") == (5e-5, 13_000)


def test_a_run_keeps_what_was_derived_when_it_began(save, flags, exp):
    begin(given := flags(2, objective="recognition", pretrained_dir=save()), exp)
    flags(200)
    assert chosen(given, "total_updates") == (13_000,)


@pytest.mark.parametrize(
    ("objective", "flag", "expected"),
    [
        (None, "init_from", ("hubert", 5e-4, 400_000)),
        ("recognition", "pretrained_dir", ("recognition", 3e-5, 80_000)),
    ],
)
def test_a_run_from_before_keeps_its_settings(save, flags, exp, monkeypatch, objective, flag, expected):
    given = flags(2, **{flag: save(objective="wav2vec2")}) | ({"objective": objective} if objective else {})
    with monkeypatch.context() as earlier:
        earlier.setattr("earful.tasks.resolution.derived_tags", lambda *_, **__: set())
        begin({"objective": "hubert"} | given, exp)
    assert chosen(given, "objective", "lr", "total_updates") == expected


def test_a_head_that_will_be_new_warms_up_alone(save, flags):
    given = flags(20, init_from=save(objective="wav2vec2"))
    names = ("freeze_finetune_updates", "head_lr_mult")
    assert chosen(given, *names) == (0, 1)
    assert (
        chosen(given | {"objective": "bestrq"}, *names)
        == chosen(given | {"keep_layers": 1}, *names)
        == (1000, 20)
    )
    save(objective="hubert")  # Of unknown labels.
    assert chosen(given, *names) == (1000, 20)
