"""Whole runs in this process: what they write, and how they resume."""

import shutil
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch
from kit import OBJECTIVES, assert_same_weights, metrics, stored
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import earful
from earful.objectives.hubert import Hubert

OWN_METRICS = {
    "hubert": ["loss_masked", "prediction_perplexity"],
    "wav2vec2": ["loss_contrastive", "loss_diversity", "prob_perplexity", "code_perplexity"],
}
RANDOM = {"dropout": 0.1, "attention_dropout": 0.1, "encoder_layerdrop": 0.3, "average_period": 2}


def names(folder):
    return sorted(path.stem for path in folder.glob("*.pt"))


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_a_run_learns_and_leaves_the_promised_files(train, exp, objective):
    out = train(objective=objective, num_epochs=16, tensorboard=True, log_interval=10).out
    assert names(exp) == ["best-valid-loss", *sorted(f"epoch-{n}" for n in range(1, 17)), "last"]
    valid = metrics(exp, "valid")
    assert [line["epoch"] for line in valid] == list(range(1, 17))
    assert valid[-1]["loss"] < 0.9 * valid[0]["loss"]
    assert stored(exp / "best-valid-loss.pt")["best_valid_loss"] == min(line["loss"] for line in valid)
    assert {"accuracy", "loss_feature_penalty", *OWN_METRICS[objective]} <= valid[0].keys()
    assert "audio s/s" in out and "left" in out and "\r" not in out
    assert "Model: " in next((exp / "log").iterdir()).read_text()
    assert len(EventAccumulator(str(exp / "tensorboard")).Reload().Scalars("valid/accuracy")) == 16
    model = earful.load(exp / "last.pt")
    features, frames = model.extract_features(torch.randn(1, 16_000))
    assert not model.training and features.shape == (1, 49, 32) and frames.tolist() == [49]


def test_validation_is_the_same_every_time_whatever_the_seed(train, exp, tmp_path):
    train(max_updates=1)
    losses = set()
    for seed in (1, 2):
        run = tmp_path / str(seed)
        train(
            run,
            init_from=exp / "last.pt",
            seed=seed,
            lr_mult="*=0",
            max_updates=2,
            valid_interval=1,
            **RANDOM,
        )
        losses |= {line["loss"] for line in metrics(run, "valid")}
    assert losses == {metrics(exp, "valid")[0]["loss"]}


@pytest.mark.parametrize(("objective", "precision"), [("hubert", "fp32"), ("wav2vec2", "bf16")])
def test_an_extended_run_is_the_uninterrupted_one(train, exp, tmp_path, objective, precision):
    flags = {"objective": objective, "precision": precision, "accum_grad": 2, **RANDOM}
    train(tmp_path / "whole", max_updates=12, **flags)
    for updates, workers in ((3, 0), (7, 2), (12, 0)):
        train(max_updates=updates, num_workers=workers, **flags)
    assert_same_weights(exp / "last.pt", tmp_path / "whole/last.pt")
    assert [line["update"] for line in metrics(exp, "train")] == list(range(1, 13))
    assert "Finished at update 12" in train(max_updates=12, **flags).out


def test_the_average_is_the_mean_of_the_sampled_weights(train, exp):
    train(max_updates=6, save_every_n=2, average_period=2)
    samples = [stored(exp / f"checkpoint-{n}.pt")["model"] for n in (2, 4, 6)]
    expected = {name: sum(sample[name] for sample in samples) / 3 for name in samples[0]}
    torch.testing.assert_close(stored(exp / "last.pt")["model_avg"], expected)


def test_numbered_checkpoints_are_pruned_and_the_timer_saves(train, exp, tmp_path):
    train(max_updates=10, save_every_n=1, keep_last_k=2)
    assert [name for name in names(exp) if "checkpoint" in name] == ["checkpoint-10", "checkpoint-9"]
    train(tmp_path / "timer", max_updates=3, save_every_n=0, save_every_minutes=1e-9)
    assert "checkpoint-2" in names(tmp_path / "timer")


@pytest.mark.parametrize("start", [{"start_epoch": 2}, {"start_batch": 5}])
def test_an_explicit_start_takes_effect_once_and_deletes_nothing(train, exp, start):
    flags = {"save_every_n": 5, "keep_last_k": 99}
    train(num_epochs=3, **flags)
    original = shutil.copy(exp / "epoch-3.pt", exp.parent)
    train(num_epochs=2, **start, **flags)
    assert "epoch-3" not in names(exp)
    (aside,) = exp.glob("set-aside-*")
    assert {"epoch-2", "epoch-3", "last"} <= set(names(aside))
    out = train(num_epochs=3, **start, **flags).out
    assert "has taken effect before" in out and "epoch-2.pt, at update" in out
    assert_same_weights(exp / "epoch-3.pt", original)
    updates = [line["update"] for line in metrics(exp, "train")]
    assert updates == list(range(1, len(updates) + 1))


def test_a_flipped_byte_in_the_newest_checkpoint_falls_back(train, exp):
    train(max_updates=4, save_every_n=2)
    original = shutil.copy(exp / "last.pt", exp.parent)
    content = bytearray((exp / "last.pt").read_bytes())
    content[content.index(stored(original)["model"]["head.embeddings"].numpy().tobytes())] ^= 1
    (exp / "last.pt").write_bytes(content)
    assert "Going on from checkpoint-2.pt" in train(max_updates=4, save_every_n=2).err
    assert_same_weights(exp / "last.pt", original)


def test_damage_to_the_pickle_falls_back_too(train, exp):
    train(max_updates=4, save_every_n=2)
    with (exp / "last.pt").open("r+b") as file:
        file.seek(4096)
        file.write(bytes(4096))
    assert "Going on from checkpoint-2.pt" in train(max_updates=4, save_every_n=2).err


def test_a_failure_in_validation_costs_no_training(train, exp, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("earful.training.step.Stepper.evaluate", Mock(side_effect=MemoryError))
        train(num_epochs=1, fails=True)
    assert names(exp) == ["epoch-1", "last"] and (exp / "status").read_text() == "failed\n"
    train(num_epochs=1)
    assert len(metrics(exp, "valid")) == 1 and "best-valid-loss" in names(exp)


def test_epochs_can_be_validated_and_saved_less_often(train, exp):
    train(num_epochs=5, epoch_interval=3, max_sample_size=1600)
    assert [line["epoch"] for line in metrics(exp, "valid")] == [3, 5]
    assert [name for name in names(exp) if "epoch" in name] == ["epoch-3", "epoch-5"]


def test_old_epochs_are_thinned_out(train, exp):
    train(num_epochs=23, keep_last_epochs=2, max_sample_size=1600)
    assert sorted(int(path.stem[6:]) for path in exp.glob("epoch-*")) == [*range(1, 11), 20, 22, 23]
    train(num_epochs=24, keep_last_epochs=2, keep_round_epochs=False, max_sample_size=1600)
    assert sorted(path.stem for path in exp.glob("epoch-*")) == ["epoch-23", "epoch-24"]


def test_init_from_needs_a_new_folder_and_its_source_only_once(train, exp, tmp_path):
    train(max_updates=1)
    assert "another --exp-dir" in train(init_from=exp / "last.pt", fails=True).err
    train(tmp_path / "new", init_from=exp / "last.pt", max_updates=1)
    shutil.rmtree(exp)
    assert "Resuming" in train(tmp_path / "new", init_from=exp / "last.pt", max_updates=2).out


def test_a_run_with_only_damaged_checkpoints_does_not_begin_again(train, exp):
    train(max_updates=1)
    (exp / "last.pt").write_bytes(b"")
    assert "Every checkpoint" in train(max_updates=2, fails=True).err


def test_changed_flags_are_reported_and_a_changed_model_or_data_refused(train, cli, corpus, exp, tmp_path):
    train(max_updates=2)
    before = (exp / "metrics.jsonl").read_text()
    cli(
        "label",
        "--manifest-dir",
        corpus / "manifests",
        "--label-dir",
        tmp_path,
        "--num-clusters",
        12,
        "--seed",
        1,
    )
    for changes, message in (
        ({"encoder_layers": 3}, "--encoder-layers was 2 and is now 3"),
        ({"objective": "wav2vec2"}, "--objective was hubert"),
        ({"label_dir": tmp_path}, "the labels differ"),
        ({"min_keep_size": 40_000}, "the training manifests differ"),
    ):
        assert message in train(max_updates=3, fails=True, **changes).err
    assert (exp / "metrics.jsonl").read_text() == before
    warnings = train(num_epochs=1, lr=0.01, lr_mult="head=2", max_duration=5).err
    assert "--lr was 0.002 and is now 0.01" in warnings and "reorders the current epoch" in warnings
    assert metrics(exp, "train")[-1]["lr"] == pytest.approx(0.01, rel=0.05)


@pytest.mark.parametrize("changes", [{}, {"num_classes": 20}, {"objective": "wav2vec2"}])
def test_init_from_takes_the_architecture_and_resets_a_head_that_does_not_fit(train, exp, tmp_path, changes):
    train(max_updates=2)
    flags = {"init_from": exp / "last.pt", "max_updates": 1, "lr_mult": "*=0"}
    out = train(tmp_path / "new", encoder_embed_dim=None, **flags, **changes).out
    old, new = stored(exp / "last.pt"), stored(tmp_path / "new/last.pt")
    assert new["progress"]["updates"] == 1
    assert ("head is reset" in out) == bool(changes)
    for name, weight in old["model"].items():
        if name.startswith("backbone.") or not changes:
            assert new["model"][name].equal(weight)
    assert (
        "has --encoder-layers 2, not 3"
        in train(tmp_path / "other", encoder_layers=3, fails=True, **flags).err
    )


def test_an_objective_is_told_of_each_applied_update_once(train, monkeypatch):
    told, forward = [], Hubert.forward

    def third_is_not_finite(self, batch, context):
        loss = forward(self, batch, context)
        return replace(loss, total=loss.total * torch.nan) if context.progress.attempts == 2 else loss

    def note(self, progress, sums):
        told.append((progress.updates, progress.skipped, self.head.embeddings.sum().item()))

    monkeypatch.setattr(Hubert, "forward", third_is_not_finite)
    monkeypatch.setattr(Hubert, "after_update", note)
    train(max_updates=4, accum_grad=2, sanity_check=True)
    assert [entry[:2] for entry in told] == [(1, 0), (2, 0), (3, 1), (4, 1)]
    assert len({entry[2] for entry in told}) == 4
