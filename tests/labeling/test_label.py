import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from kit import CLUSTERS, as_flags, assert_near, melody, write_audio
from processes import finish, start

from earful.data.label_folder import read_labels, write_labels
from earful.evaluation.phones import phone_scores
from earful.labeling import clustering, features


def test_a_long_recording_has_the_same_cepstra_in_blocks(monkeypatch):
    clip = SimpleNamespace(read=lambda: melody(1.234).astype(np.float32), samples=19_744)
    whole = features._cepstra(clip)
    monkeypatch.setattr(features, "_MFCC_BLOCK", 25)
    assert_near(features._cepstra(clip), whole)


def test_labels_are_repeatable_and_skipped_until_an_input_changes(cli, corpus, tmp_path):
    command = ("label", "--manifest-dir", corpus / "manifests", "--label-dir", tmp_path, "--num-clusters")
    cli(*command, CLUSTERS, "--num-workers", 0)
    store = read_labels(tmp_path)
    assert (store.num_clusters, store.rate, len(store["clip00"])) == (CLUSTERS, 100, 198)
    assert store.identity == read_labels(corpus / "labels").identity
    assert "up to date" in cli(*command, CLUSTERS).out
    assert "up to date" in cli(*command[:-1]).out
    assert "Fitting k-means on 1 cuts" in cli(*command, 5, "--fit-duration", 1).out
    assert read_labels(tmp_path)["clip09"].max() == 4


def test_normalised_labels_ignore_a_recordings_volume(cli, tmp_path):
    audio = 0.2 * np.random.default_rng(0).standard_normal(48_000)
    write_audio(tmp_path / "audio/loud.wav", audio)
    write_audio(tmp_path / "audio/quiet.wav", audio / 5)
    cli("prepare", tmp_path / "audio", "--manifest-dir", tmp_path, "--keep-repeats", 1)
    command = ("label", "--manifest-dir", tmp_path, "--label-dir", tmp_path, "--num-clusters", 8)

    def agreement(normalize):
        cli(*command, "--normalize-features", normalize)
        store = read_labels(tmp_path)
        return np.mean(store["loud"] == store["quiet"])

    assert agreement(0) < 0.5 and agreement(1) > 0.95
    assert "up to date" in cli(*command).out


@pytest.mark.parametrize(("labels", "pnmi", "purity"), [([0, 1, 2, 2], 1, 1), ([0, 1, 0, 1], 0, 0.5)])
def test_phone_scores(tmp_path, labels, pnmi, purity):
    write_labels(tmp_path, [("a", np.repeat(labels, 10))], {"num_clusters": 3, "label_rate": 100})
    scores = phone_scores(read_labels(tmp_path), {"a": [(0.01, 0.21, "AA"), (0.21, 0.41, "B")]})
    assert (scores["pnmi"], scores["phone_purity"]) == pytest.approx((pnmi, purity))


@pytest.mark.parametrize(("text", "message"), [("clip00 1 0.0 AA", "line 1"), ("other 1 0 1 AA", "No id in")])
def test_bad_alignments_are_refused_before_any_work(cli, corpus, tmp_path, text, message):
    (tmp_path / "phones.ctm").write_text(text)
    folders = ("--manifest-dir", corpus / "manifests", "--label-dir", tmp_path / "labels")
    assert message in cli("label", *folders, "--phones", tmp_path / "phones.ctm", fails=True).err
    assert not (tmp_path / "labels").exists()


@pytest.mark.slow
def test_pnmi_on_real_speech(cli, shared, tmp_path):
    files = sorted((shared / "speech/unlabelled").rglob("*.opus"))[::6]  # 1.2 h, of every speaker.
    (tmp_path / "some.txt").write_text("\n".join(map(str, files)))
    cli("prepare", tmp_path / "some.txt", "--manifest-dir", tmp_path)
    cli(
        "label", "--manifest-dir", tmp_path, "--label-dir", tmp_path, "--phones", shared / "speech/phones.ctm"
    )
    assert json.loads((tmp_path / "info.json").read_text())["pnmi"] == pytest.approx(0.33, abs=0.03)


@pytest.fixture
def relabel(train, corpus, exp):
    def command(label_dir, encoder="transformer"):
        train(max_updates=1, encoder=encoder)
        flags = {"checkpoint": exp / "last.pt", "layer": 2, "num_clusters": 8, "fit_duration": 20}
        return ["label", *as_flags(flags | {"manifest_dir": corpus / "manifests", "label_dir": label_dir})]

    return command


@pytest.mark.parametrize("encoder", ["transformer", "zipformer"])
@pytest.mark.slow
def test_a_models_layer_gives_labels_that_train(cli, train, relabel, tmp_path, encoder):
    cli(*relabel(tmp_path / "batched", encoder))
    cli(*relabel(tmp_path / "single", encoder), "--max-duration", 1)
    batched, single = read_labels(tmp_path / "batched"), read_labels(tmp_path / "single")
    assert (batched.rate, len(batched["clip00"])) == (50, 99)
    assert np.mean(batched["clip12"] == single["clip12"]) > 0.95
    assert (
        "8 clusters at 50 Hz" in train(tmp_path / "second", label_dir=tmp_path / "batched", max_updates=1).out
    )
    layer_two = {"transformer": -1, "zipformer": -2}[encoder]  # Of two layers, and three stacks.
    cli(*relabel(tmp_path / "backwards", encoder), "--layer", layer_two)
    assert read_labels(tmp_path / "backwards").identity == batched.identity
    assert "--layer 9" in cli(*relabel(tmp_path / "deep", encoder), "--layer", 9, fails=True).err


def test_relabelling_does_not_replace_the_first_labels_unasked(cli, relabel, corpus, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(corpus / "labels", "data/labels")
    assert "--label-dir" in cli(*relabel(None), fails=True).err


def test_interrupted_labelling_resumes(cli, relabel, tmp_path, monkeypatch):
    cli(*relabel(tmp_path / "whole"))
    save = clustering._save

    def until_the_fifth_shard(path, **arrays):
        if path.name == "5.npz":
            raise KeyboardInterrupt
        save(path, **arrays)

    with monkeypatch.context() as patch:
        patch.setattr(clustering, "_save", until_the_fifth_shard)
        cli(*relabel(tmp_path / "parts"), fails=True)
    out = cli(*relabel(tmp_path / "parts")).out
    assert "5 of 16 shards" in out and "Fitting" not in out
    assert read_labels(tmp_path / "parts").identity == read_labels(tmp_path / "whole").identity
    assert not list((tmp_path / "parts").glob(".unfinished*"))


@pytest.mark.slow
def test_two_ranks_give_the_labels_of_one(relabel, tmp_path):
    for ranks in (1, 2):
        finish(start([*relabel(tmp_path / str(ranks)), "--world-size", ranks]))
    assert read_labels(tmp_path / "1").identity == read_labels(tmp_path / "2").identity
