"""A run that went wrong is told from a good one, and nothing builds on it unasked."""

import json

import pytest
from kit import stored

import earful
from earful import UserError
from earful.experiment.status import read_status, refuse_bad_run

GOOD = {"loss": 1.0, "accuracy": 0.6, "trivial_accuracy": 0.2}


@pytest.mark.parametrize(
    ("written", "figures", "updates", "status", "passes"),
    [
        ("finished", {}, 900, "finished", (True, True)),
        ("stopped", {"accuracy": 0.2}, 900, "stopped", (True, True)),
        ("failed", {}, 5, "failed", (False, False)),
        ("finished", {"accuracy": 0.2}, 900, "unusable", (False, False)),
        ("unusable", {"accuracy": 0.2}, 200, "unusable", (False, True)),
        ("unusable", {"collapsed": 1}, 900, "unusable", (False, False)),
        ("unusable", {"loss": None}, 5, "unusable", (False, False)),
        ("unusable", {"blank_share": 1, "cer": 1}, 900, "unusable", (False, True)),
    ],
)
def test_what_may_be_built_on_and_what_may_be_tried(tmp_path, written, figures, updates, status, passes):
    line = {"split": "train", "update": updates, "epoch": 1} | GOOD | figures
    (tmp_path / "metrics.jsonl").write_text(json.dumps(line) + "\n")
    (tmp_path / "status").write_text(f"{written}\n")
    assert read_status(tmp_path) == status
    for strict, expected in zip((True, False), passes, strict=True):
        if expected:
            refuse_bad_run(tmp_path, strict)
        else:
            with pytest.raises(UserError, match=f"status {status}.*last.pt"):
                refuse_bad_run(tmp_path, strict)


def test_later_stages_stop_unless_they_are_given_a_checkpoint(tree):
    tree("prepare", "label", "pretrain")
    run = tree / "pretrain"
    assert (run / "status").read_text() == "unusable\n" and earful.load(run)
    for command, flag, own in (
        ("finetune", "pretrained_dir", {"dry_run": True}),
        ("pretrain", "init_from", {"dry_run": True, "exp_dir": tree / "next"}),
        ("label", "checkpoint", {"label_dir": tree / "new"}),
    ):
        assert str(run / "last.pt") in tree(command, fails=True, **own, **{flag: run}).err
        tree(command, **own, **{flag: run / "last.pt"})
    (run / "status").write_text("failed\n")
    assert "status failed" in tree("decode", checkpoint=None, exp_dir=run, fails=True).err
    with pytest.raises(UserError, match="status failed"):
        earful.load(run)


def test_a_run_that_is_over_refuses_flags_that_would_do_nothing(tree):
    tree("prepare", "finetune")
    before = (tree / "finetune/last.pt").read_bytes()
    message = tree("finetune", lr=1e-4, mask_prob=0.2, fails=True).err
    assert all(part in message for part in ("is over", "--lr", "--mask-prob", "no effect"))
    assert "nothing is trained" in tree("finetune", num_workers=1).out
    assert (tree / "finetune/last.pt").read_bytes() == before
    tree("finetune", lr=1e-4, max_updates=2)
    assert stored(tree / "finetune/last.pt")["settings"]["lr"] == 1e-4


@pytest.mark.parametrize("objective", ["wav2vec2", "data2vec2", "dinosr"])
def test_with_a_teacher_the_lowest_loss_is_not_called_the_best(tree, objective):
    assert "valid: loss" in tree("prepare", "pretrain", objective=objective).out
    assert (tree / "pretrain/best-valid-loss.pt").exists() == (objective == "wav2vec2")
