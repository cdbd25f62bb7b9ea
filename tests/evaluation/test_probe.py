import json
import shutil
from itertools import combinations

import pytest
from kit import ROOT, assert_same_weights, metrics, pretrain_flags, stored
from processes import finish, start

from earful.evaluation import prober as probing
from earful.evaluation import sample
from earful.experiment.quality import read_probe
from earful.training import probing as in_training


@pytest.mark.slow
def test_a_model_is_probed_once_and_labels_take_its_best_layer(
    cli, train, exp, tunes, corpus, tmp_path, monkeypatch
):
    train(max_updates=1)
    label = ["label", "--checkpoint", exp / "last.pt", "--layer", "best", "--num-clusters", 5]
    label += ["--manifest-dir", corpus / "manifests", "--label-dir", tmp_path / "labels"]
    assert "--phones" in cli(*label, fails=True).err

    command = ["probe", exp, "--cuts", tunes.manifest, "--phones", tunes.phones]
    assert "ABX across" in cli(*command).out
    result = json.loads((exp / "probe.json").read_text())
    best = min(result["layers"], key=lambda layer: layer["cer"])
    assert [layer["layer"] for layer in result["layers"]] == [1, 2] and result["best_layer"] == best["layer"]
    assert result["baseline"]["cer"] < 0.1 and result["baseline"]["speaker_accuracy"] > 0.95
    assert best["cer_interval"][0] <= best["cer"] <= best["cer_interval"][1]

    monkeypatch.setattr(probing, "measure", None)
    assert "as in" in cli(*command).out
    cli(*label)
    assert json.loads((tmp_path / "labels/info.json").read_text())["source"]["layer"] == best["layer"]
    cli("report", exp)
    assert all(part in (exp / "report.html").read_text() for part in ("CER, by layer", "filter banks"))


def test_audio_alone_chooses_no_layer(cli, save, corpus, tmp_path):
    first = save().rename(tmp_path / "first.pt")
    flags = ["--cuts", corpus / "manifests/audio_cuts_train.jsonl.gz", "--probe-duration", 30, "--out"]
    assert (
        "No layer is chosen"
        in cli("probe", first, save(encoder="zipformer"), *flags, tmp_path / "both.json").out
    )
    one, other = json.loads((tmp_path / "both.json").read_text())["models"]
    assert one["best_layer"] is None and len(other["layers"]) == 3
    assert one["layers"][0].keys() == {"layer", "effective_rank", "cluster_use"}
    cli("probe", first, "--untrained", 1, *flags, tmp_path / "random.json")
    assert read_probe(tmp_path / "random.json")["layers"] != one["layers"]
    (tmp_path / "mine.json").write_text("{}")
    assert "mine.json" in cli("probe", first, *flags, tmp_path / "mine.json", fails=True).err
    (tmp_path / "other.ctm").write_text("nobody 1 0 1 A")
    assert "other.ctm" in cli("probe", first, "--phones", tmp_path / "other.ctm", *flags[:-1], fails=True).err


def test_a_stored_probe_gives_its_report(cli, tmp_path):
    folder = shutil.copytree(ROOT / "tests/stored/v1/run", tmp_path / "run")
    shutil.copy(ROOT / "tests/stored/v1/probe.json", folder)
    cli("report", folder)
    assert "ABX across, by layer" in (folder / "report.html").read_text()


def probe_flags(tunes):
    return {
        "probe_cuts": tunes.manifest,
        "probe_phones": tunes.phones,
        "probe_interval": 2,
        "probe_duration": 32,
    }


NOISY = {"dropout": 0.1, "encoder_layerdrop": 0.3, "max_updates": 5, "average_period": 2}


def test_probing_changes_no_bit_of_a_run_and_keeps_the_best(cli, train, tunes, tmp_path, monkeypatch):
    merits = iter([1, 3, 2])
    monkeypatch.setattr(in_training, "merit", lambda *_: next(merits))
    train(tmp_path / "plain", **NOISY)
    for limit in (2, 5):
        train(
            tmp_path / "probed", **NOISY | {"max_updates": limit, "tensorboard": True}, **probe_flags(tunes)
        )
    assert_same_weights(tmp_path / "plain/last.pt", tmp_path / "probed/last.pt")
    lines = metrics(tmp_path / "probed", "probe")
    assert [line["update"] for line in lines] == [2, 4, 5]
    assert lines[0]["phone_accuracy"] == max(lines[0][f"layer_{n}/phone_accuracy"] for n in (1, 2))
    assert stored(tmp_path / "probed/best-probe.pt")["progress"]["updates"] == 4
    assert any(
        b"layer_2/pnmi" in path.read_bytes() for path in tmp_path.glob("probed/tensorboard/**/events*")
    )
    cli("report", tmp_path)
    assert "Phone accuracy, by update" in (tmp_path / "report.html").read_text()
    assert "--probe-cuts" in train(probe_interval=3, fails=True).err


@pytest.mark.slow
def test_a_long_probe_on_two_ranks_changes_no_bit(corpus, tunes, tmp_path):
    finish(start(pretrain_flags(corpus, tmp_path / "plain", world_size=2, **NOISY)))
    flags = pretrain_flags(corpus, tmp_path / "probed", world_size=2, **NOISY, **probe_flags(tunes))
    finish(start(flags, PLANT="slow_probe"))
    assert_same_weights(tmp_path / "plain/last.pt", tmp_path / "probed/last.pt")
    assert len(metrics(tmp_path / "probed", "probe")) == 3


def test_the_few_aligned_speakers_of_a_large_corpus_all_get_into_the_sample(tunes, monkeypatch):
    monkeypatch.setattr(sample, "_SPEAKERS_AT_ONCE", 2)
    for pair in combinations(sorted(set(tunes.cuts.speakers)), 2):
        ids = [id for id, speaker in zip(tunes.cuts.ids, tunes.cuts.speakers, strict=True) if speaker in pair]
        assert set(
            sample.Sample.of(tunes.cuts, {id: tunes.alignments[id] for id in ids}, 24).speakers
        ) == set(pair)
