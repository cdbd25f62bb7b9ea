"""A failed write is named, keeps the old file and heals on a rerun. A failed read proves no damage."""

import errno
import io
import os
import shutil
import zipfile
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import soundfile
import torch
from kit import contents, metrics, quota

from earful.decoding.transcriber import Transcriber
from earful.labeling import clustering

DEEP = "[" * 50_000


@pytest.mark.parametrize("missing", [1, 30_000])
@pytest.mark.parametrize("source", ["talks", "wav.scp"])
def test_a_copy_that_does_not_fit_stops_prepare(tree, source, missing):
    (tree / "wav.scp").write_text("talk cat talks/talk2.wav |")
    tree.corpus, flags = source, {"allow_commands": source == "wav.scp"}
    tree("prepare", manifest_dir=tree / "whole", **flags)
    whole = contents(tree / "whole/converted")
    with quota(min(map(len, whole.values())) - missing):
        assert str(tree / "manifests/converted") in tree("prepare", fails=True, **flags).err
    assert "Rejected: 0" in tree("prepare", **flags).out and contents(tree / "manifests/converted") == whole
    assert all(len(soundfile.read(io.BytesIO(content))[0]) == 40_000 for content in whole.values())


@pytest.mark.parametrize(
    ("command", "folder", "file", "changes"),
    [
        ("label", "labels", "centroids.npy", {"num_clusters": 30}),
        ("label", "labels", "labels.bin", {"seed": 7}),
        ("extract", "features", "talk0.npy", {"layer": 1}),
        ("decode", "decoded", "scores.json", {"decoding_method": "beam_search"}),
        ("bpe", ".", "bpe.model", {"vocab_size": 15}),
    ],
)
def test_a_result_that_does_not_fit_leaves_the_old_one(tree, command, folder, file, changes):
    tree("prepare", "finetune", command)
    before = contents(tree / folder)
    shutil.copytree(tree / folder, tree.root.with_name("before"))
    tree(command, **changes)
    wanted = (tree / folder / file).read_bytes()
    shutil.rmtree(tree / folder)
    tree.root.with_name("before").rename(tree / folder)
    with quota(len(wanted) - 10):
        assert str(tree / folder) in tree(command, fails=True, **changes).err
    assert contents(tree / folder) == before
    tree(command, **changes)
    assert (tree / folder / file).read_bytes() == wanted != before[file]


def test_centroids_that_do_not_fit_are_not_left_cut_off(tree, monkeypatch):
    tree("prepare")
    with monkeypatch.context() as patch:
        patch.setattr(clustering, "write_labels", mock.Mock(side_effect=KeyboardInterrupt))
        tree("label", num_clusters=25, fails=True)
    with quota(3500):  # Enough for the labels themselves.
        assert "centroids.npy" in tree("label", num_clusters=25, fails=True).err
    tree("label", num_clusters=25)
    assert np.load(tree / "labels/centroids.npy").shape == (25, 39)


def test_decode_tries_its_folder_before_the_work(tree, monkeypatch):
    tree("prepare", "finetune")
    monkeypatch.setattr(Transcriber, "transcribe", None)
    assert "talk0.txt" in tree("decode", out_dir=tree / "talks/talk0.txt/out", fails=True).err


@pytest.mark.parametrize("out", ["exported", pytest.param("model.onnx", marks=pytest.mark.slow)])
def test_an_export_that_does_not_fit_is_named(cli, save, tmp_path, out):
    model = save()
    with quota(20_000):
        assert str(tmp_path / out) in cli("export", model, tmp_path / out, fails=True).err
    assert list(tmp_path.iterdir()) == [model]


def test_a_run_goes_on_without_tensorboard(train, exp):
    exp.mkdir()
    (exp / "tensorboard").write_text("in the way")
    assert train(max_updates=3, tensorboard=True).err.count("goes on without it") == 1
    assert len(metrics(exp, "train")) == 3


@pytest.mark.parametrize(
    ("owner", "name", "error", "stops"),
    [
        (torch, "load", OSError(errno.EIO, os.strerror(errno.EIO)), True),
        (zipfile, "_EndRecData", OSError(errno.ESTALE, os.strerror(errno.ESTALE)), True),
        (zipfile.ZipFile, "testzip", RuntimeError("file read failed"), False),
    ],
)
def test_a_passing_error_does_not_mark_a_checkpoint(train, exp, monkeypatch, owner, name, error, stops):
    train(max_updates=2, save_every_n=1)
    original = getattr(owner, name)

    def failing_once(*arguments, **options):
        monkeypatch.setattr(owner, name, original)
        raise error

    monkeypatch.setattr(owner, name, failing_once)
    assert ("Run the same command again" in train(max_updates=3, fails=stops).err) == stops
    train(max_updates=3)
    assert not list(exp.glob("*.damaged"))


def test_audio_that_a_passing_error_hid_is_taken_on_a_rerun(tree, monkeypatch):
    opening = io.open

    def failing(path, *arguments, **options):
        if str(path).endswith("talk3.wav"):
            raise OSError(errno.EIO, os.strerror(errno.EIO), str(path))
        return opening(path, *arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(io, "open", failing)
        assert "5 cuts" in tree("prepare").out
    assert "6 cuts" in tree("prepare").out


@pytest.mark.parametrize(
    "line", ["{}", "3", '{"split": "train", "update": 1, "epoch": 1, "loss": "x"}', DEEP], ids=len
)
def test_a_bad_line_of_metrics_or_events_is_passed_over(tree, line):
    tree("prepare", "finetune")
    for name in ("metrics.jsonl", "events.jsonl"):
        with (tree / "finetune" / name).open("a") as file:
            print(line, file=file)
    tree("report", "finetune", max_updates=2)
    assert [line["update"] for line in metrics(tree / "finetune", "train")] == [1, 2]


@pytest.mark.parametrize("text", ["", "{}", DEEP], ids=len)
def test_bad_small_files_are_named(tree, text):
    tree("prepare", "finetune", save_every_n=1)
    tree("decode", out_dir=None)
    (scores,) = tree.root.rglob("scores.json")
    for path in (scores, tree / "finetune/start.json", tree / "manifests/talks.prepared.json"):
        path.write_text(text)
    assert str(scores) in tree("report").err
    tree("decode", out_dir=None)
    assert not tree("report").err
    assert "start.json" in tree("finetune", start_batch=1, fails=True).err
    assert "talks.prepared.json" in tree("prepare", fails=True).err
    (tree / "deep.jsonl").write_text(text)
    assert "deep.jsonl" in tree("decode", cuts=tree / "deep.jsonl", fails=True).err


def test_a_damaged_shard_of_labels_is_made_again(tree, monkeypatch):
    tree("prepare", "label", label_dir=tree / "whole")
    with monkeypatch.context() as patch:
        patch.setattr(clustering, "write_labels", mock.Mock(side_effect=KeyboardInterrupt))
        tree("label", fails=True)
    for path in tree.root.glob("labels/.unfinished-*/*"):
        os.truncate(path, 100)
    tree("label")
    assert contents(tree / "labels") == contents(tree / "whole") and path


@pytest.mark.parametrize(
    ("free", "message"), [(0.5, "Error: A checkpoint needs"), (2, "Warning: The checkpoints")]
)
def test_a_run_checks_the_free_space_at_its_start(train, exp, tmp_path, monkeypatch, free, message):
    train(tmp_path / "first", max_updates=10)
    size = (tmp_path / "first/last.pt").stat().st_size
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(total=1e12, free=free * size))
    assert message in train(max_updates=1, fails=free < 1).err
    assert message not in train(tmp_path / "first", max_updates=10).err
