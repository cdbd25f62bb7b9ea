"""Planted faults in a job of two processes. Each must end in the right diagnosis, and never in a hang."""

import os
import shutil
import time

import pytest
from kit import OBJECTIVES, assert_same_weights, metrics, pretrain_flags, stored
from processes import finish, start

pytestmark = pytest.mark.slow


@pytest.fixture
def objective():
    return "hubert"


@pytest.fixture
def job(corpus, exp, objective):
    def run(plant="", status=1, **changes):
        flags = {"objective": objective, "world_size": 2, "save_every_n": 3, "max_updates": 40} | changes
        # The output ends when every process that holds it has gone, so none is left behind.
        return finish(start(pretrain_flags(corpus, exp, **flags), PLANT=plant), status)

    return run


@pytest.mark.parametrize(("objective", "direction"), [("hubert", "forward"), ("wav2vec2", "backward")])
def test_overflow(job, exp, direction):
    output = job(f"overflow {direction}", max_nonfinite=3)
    assert f"{direction} pass of backbone.encoder.layers.1.expand (Linear)" in output
    assert f"checkpoint: {exp / 'checkpoint-3.pt'}" in output and "Traceback" not in output
    assert f"Cuts: {', '.join(stored(exp / 'bad-batch.pt')['cut_ids'])}\n" in output
    assert_same_weights(exp / "bad-model.pt", exp / "checkpoint-3.pt")


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_collapse(job, objective):
    plant, symptom = {
        "wav2vec2": ("collapse", "(code_perplexity "),
        "hubert": ("constant_predictions", "(prediction_perplexity "),
    }[objective]
    output = job(plant, collapse_patience=10)
    assert output.index(symptom) < output.index("Error: ")
    assert output.count(symptom) == 2 and "--collapse-patience" in output


@pytest.mark.parametrize(("how", "cause"), [("killed", "SIGKILL"), ("raises", "the real cause")])
def test_a_dead_rank_ends_the_job(job, exp, how, cause):
    output = job(f"die {how}")
    assert time.time() - (exp / "metrics.jsonl").stat().st_mtime < 30
    assert cause in output and "peer" not in output


def test_full_disk_then_a_truncated_checkpoint(job, exp):
    output = job("full_disk", keep_last_k=1)
    assert f"write {exp / 'last.pt'}" in output and "Traceback" not in output
    assert stored(exp / "last.pt")["progress"]["updates"] == 3
    assert (exp / "checkpoint-3.pt").exists() and not list(exp.glob(".*.partial"))

    job(status=0, max_updates=6)
    original = shutil.copy(exp / "last.pt", exp.parent)
    os.truncate(exp / "checkpoint-6.pt", 1000)
    output = job(status=0, max_updates=6)
    assert (exp / "checkpoint-6.pt.damaged").exists() and "epoch-1.pt" in output
    assert_same_weights(exp / "last.pt", original)


def test_deleted_audio_files(job, cli, corpus, exp, tmp_path):
    shutil.copytree(corpus / "audio", tmp_path / "audio")
    cli("prepare", tmp_path / "audio", "--manifest-dir", tmp_path / "manifests")
    for name in ("clip01.wav", "clip12.wav"):
        (tmp_path / "audio" / name).unlink()
    output = job(status=0, manifest_dir=tmp_path / "manifests", max_updates=12)
    assert output.count("clip01.wav") == output.count("clip12.wav") == 1
    assert len(metrics(exp, "train")) == 12


def test_a_slow_save_does_not_time_the_other_ranks_out(job, exp):
    job("slow_save", status=0, save_every_n=0, save_every_minutes=1e-9, max_updates=4)
    assert len(metrics(exp, "train")) == 4
