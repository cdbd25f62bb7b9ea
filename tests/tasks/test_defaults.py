"""A run keeps the defaults that it began with, whatever the presets have become."""

import pytest
import torch
from kit import ROOT, stored

from earful.config.tags import preset_table
from earful.tasks.resolution import resolve

STORED = ROOT / "tests/stored/v1/hubert.pt"
SCRATCH = {"objective": "recognition", "preset": "small"}
ZIPFORMER = {"encoder": "zipformer", "frontend": "fbank"}


def test_a_revised_preset_reaches_new_runs_only(train, exp, tmp_path, monkeypatch):
    train(max_updates=1, weight_decay=0.5)
    for name, value in {"lr": 0.1, "weight_decay": 0.2}.items():
        monkeypatch.setitem(preset_table("tiny").tables["adamw"].values, name, value)
    for updates in (2, 3):
        train(max_updates=updates)
    train(tmp_path / "new", max_updates=1)
    old, new = (stored(run / "last.pt")["settings"] for run in (exp, tmp_path / "new"))
    # A flag that is no longer typed gives way to the default, as the run knew it.
    assert (old["lr"], old["weight_decay"], new["lr"], new["weight_decay"]) == (2e-3, 0.01, 0.1, 0.2)


@pytest.mark.parametrize(
    ("model", "then"),
    [
        ({}, {"lr": 1e-3, "mask_prob": 0.1, "compile": False, "num_workers": 2}),
        (ZIPFORMER, {"optimizer": "adamw", "lr": 1e-3, "mask_prob": 0.1, "mask_length": 5}),
    ],
)
def test_a_checkpoint_without_its_defaults_resumes_with_those_of_its_time(
    finetune, exp, monkeypatch, model, then
):
    flags = {"preset": "small", "max_keep_size": 48_000, "encoder_unmasked_dim": None, **model}
    with monkeypatch.context() as earlier:
        earlier.delitem(preset_table("small").tables["recognition"].tables, "scratch")
        finetune(max_updates=1, compile=False, num_workers=2, **flags)
    before = stored(exp / "last.pt")
    del before["defaults"]
    torch.save(before | {"format_version": 1}, exp / "last.pt")
    for updates in (2, 3):
        finetune(max_updates=updates, **flags)
    settings = stored(exp / "last.pt")["settings"]
    assert settings == before["settings"] | {"max_updates": 3} and then.items() <= settings.items()


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, {"lr": 3e-4, "mask_prob": 0}),
        (ZIPFORMER, {"scheduler": "three-stage", "base_lr": 0.06, "mask_prob": 0.15, "mask_length": 4}),
        (ZIPFORMER | {"optimizer": "adamw"}, {"lr": 1e-3, "scheduler": "three-stage"}),
        (ZIPFORMER | {"base_lr": 0.01}, {"scheduler": "three-stage"}),
    ],
)
def test_a_small_model_from_scratch_gets_what_suits_it_unless_flags_ask_otherwise(given, expected):
    assert expected.items() <= resolve(SCRATCH | given, resumes=False).run.to_values().items()


@pytest.mark.parametrize(
    ("given", "now", "then"),
    [
        ({}, {"keep_last_epochs": 5, "keep_last_k": 2}, {"keep_last_epochs": 30, "keep_last_k": 5}),
        ({"preset": "large"}, {"max_sample_size": 250_000}, {"max_sample_size": 320_000}),
        ({"preset": "large", "objective": "wav2vec2"}, {"max_sample_size": 320_000}, {}),
        (
            {"preset": "large", "objective": "recognition", "pretrained_dir": STORED},
            {"max_duration": 80, "mask_prob": 0.5, "freeze_finetune_updates": 10_000},
            {"max_duration": 200, "mask_prob": 0.65, "freeze_finetune_updates": 0},
        ),
    ],
)
def test_full_size_runs_of_e242c7c_keep_their_settings_and_checkpoints(exp, given, now, then):
    given = given | {"exp_dir": exp, "manifest_dir": exp / "none"}  # The checkout's own would set the hours.
    values = resolve(given).run.to_values()
    assert now.items() <= values.items() and not values.pop("keep_round_epochs")
    exp.mkdir()
    old = {"format_version": 1, "model": {}, "optimizer": {}, "data": {}, "settings": values | then}
    torch.save(old, exp / "last.pt")
    assert (then | {"keep_round_epochs": True}).items() <= resolve(given).run.to_values().items()


def test_small_hubert_takes_filter_banks_but_a_run_on_the_waveform_stays_there(cli, corpus, exp, monkeypatch):
    run = resolve({"preset": "small"}, resumes=False).run
    assert (run.model.choices.frontend, str(run.loop.exp_dir)) == ("kaldi", "exp/hubert")
    assert (
        resolve({"preset": "small", "objective": "bestrq"}, resumes=False).run.model.choices.frontend
        == "conv"
    )

    folders = "--manifest-dir", corpus / "manifests", "--label-dir", corpus / "labels", "--exp-dir", exp
    command = "pretrain", "--preset", "small", *folders, "--max-duration", 5, "--encoder-layers", 1
    with monkeypatch.context() as earlier:
        earlier.delitem(preset_table("small").tables["hubert"].tables, "transformer")
        cli(*command, "--max-updates", 1)
    before = stored(exp / "last.pt")["settings"]
    cli(*command, "--max-updates", 2)
    assert stored(exp / "last.pt")["settings"] == before | {"max_updates": 2, "frontend": "conv", "lr": 2e-3}
