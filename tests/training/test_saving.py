"""Checkpoints are written while training goes on, and the next epoch is read ahead."""

import errno
import signal
import threading
from itertools import count

import pytest
import torch
from kit import assert_same_weights, make_objective, make_stepper, metrics, pretrain_flags, stored
from processes import finish, start

from earful.data.cuts import read_cuts
from earful.data.loader import CroppingLoader
from earful.data.manifest import find_manifests
from earful.data.plan import CropConfig
from earful.experiment.folder import CheckpointConfig, Experiment
from earful.training.checkpointing import ModelAverage, RunState, Saver
from earful.training.metrics import MetricsLogger


@pytest.mark.parametrize("optimizer", ["adamw", "scaled-adam"])
def test_training_goes_on_during_a_write_and_does_not_change_it(train, exp, tmp_path, monkeypatch, optimizer):
    flags = {"optimizer": optimizer, "max_duration": 4, "average_period": 1}
    train(tmp_path / "short", max_updates=3, **flags)
    later, save = threading.Event(), torch.save
    monkeypatch.setattr(MetricsLogger, "advance", lambda _, progress: progress.updates == 5 and later.set())
    monkeypatch.setattr(torch, "save", lambda *arguments: later.wait(30) and save(*arguments))
    train(max_updates=6, save_every_n=3, **flags)
    assert_same_weights(exp / "checkpoint-3.pt", tmp_path / "short/last.pt")
    moments = [stored(path)["optimizer"] for path in (exp / "checkpoint-3.pt", tmp_path / "short/last.pt")]
    torch.testing.assert_close(*moments, rtol=0, atol=0)


def test_each_state_is_written_once(train, exp, monkeypatch):
    written, save = [], torch.save
    monkeypatch.setattr(
        torch, "save", lambda state, file: written.append(state["progress"]["updates"]) or save(state, file)
    )
    train(num_epochs=2, save_every_minutes=1e-9, keep_last_k=99)
    assert written == list(range(metrics(exp, "train")[-1]["update"] + 1))
    assert (exp / "epoch-1.pt").samefile(exp / f"checkpoint-{metrics(exp, 'valid')[0]['update']}.pt")


def test_a_failed_write_stops_the_run_before_the_next_one_is_due(train, exp, monkeypatch):
    def full(state, file):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(torch, "save", full)
    assert "No space left" in train(max_updates=99, save_every_n=20, epoch_interval=99, fails=True).err
    assert metrics(exp, "train")[-1]["update"] < 39 and (exp / "status").read_text() == "failed\n"


def test_a_save_waits_for_a_rank_that_is_rescuing_the_run(tmp_path):
    state = RunState(make_stepper(), ModelAverage(0), {}, 1)
    main, other = (Saver(Experiment(tmp_path, CheckpointConfig()), state) for _ in range(2))
    saving = threading.Thread(target=lambda: main.save([]) or main.wait())
    with other._claimed():
        saving.start()
        saving.join(1)
        assert not (tmp_path / "last.pt").exists()
    saving.join()
    assert stored(tmp_path / "last.pt")["plan_length"] == 1


@pytest.mark.slow
def test_a_kill_during_a_background_write_loses_nothing(train, corpus, exp, tmp_path):
    flags = {"max_updates": 9, "save_every_n": 3, "max_duration": 4, "average_period": 2}
    finish(start(pretrain_flags(corpus, exp, **flags), PLANT="killed_in_the_background"), -signal.SIGKILL)
    assert metrics(exp, "train")[-1]["update"] == 7 and (exp / ".last.pt.partial").stat().st_size
    assert "at update 3" in finish(start(pretrain_flags(corpus, exp, **flags)))
    finish(start(pretrain_flags(corpus, tmp_path / "whole", **flags)))
    assert_same_weights(exp / "last.pt", tmp_path / "whole/last.pt")
    assert not list(exp.glob(".*.partial"))


def test_reading_goes_on_across_epochs(corpus):
    cuts = read_cuts(find_manifests(corpus / "manifests"))
    loader = CroppingLoader(cuts, make_objective(objective="wav2vec2").target_drawer(), CropConfig(30))
    loader.workers, begun = 2, []
    plans = (begun.append(epoch) or loader.plan(0, epoch) for epoch in count(1))
    shares = loader.updates_of_epochs(plans, rank=1, ranks=2, accum=2)
    for epoch in (1, 2):
        for expected in loader.updates(loader.plan(0, epoch), 1, 2, 2):
            share = next(shares)
            assert [batch.seed for batch in share.batches] == [batch.seed for batch in expected.batches]
            assert share.taken == expected.taken
        assert epoch + 1 in begun
