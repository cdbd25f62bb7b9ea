"""What each release stored must open in all later ones. The files in stored/ never change."""

import shutil
from pathlib import Path

import pytest
import torch
from kit import (
    NO_DROPOUT,
    START,
    assert_near,
    make_batch,
    make_stepper,
    melody,
    stored,
    write_audio,
)

import earful
from earful.config.model import load_recogniser
from earful.data.cuts import read_cuts
from earful.data.label_folder import read_labels
from earful.data.manifest import find_manifests
from earful.prepare.ledger import Ledger

STORED = Path(__file__).with_name("stored") / "v1"
AUDIO = torch.tensor(melody(0.3), dtype=torch.float32)[None]


@pytest.mark.parametrize("name", ["hubert", "recogniser"])
def test_checkpoints_give_the_features_they_gave(name):
    features, _ = earful.load(STORED / f"{name}.pt").extract_features(AUDIO)
    assert_near(features, stored(STORED / "features.pt")[name])


def test_a_recogniser_without_a_text_rule_keeps_the_old_one():
    recogniser = load_recogniser(stored(STORED / "recogniser.pt"), STORED)
    assert recogniser.vocabulary.rule("Buße, well-known") == "BUSSE WELL KNOWN"


def test_manifests_and_labels():
    cuts, labels = read_cuts(find_manifests(STORED / "manifests")), read_labels(STORED / "labels")
    labels.check_usable(cuts)
    assert (list(cuts.texts), len(labels["1-1-0"]), labels.num_clusters) == (["DO RE"] * 3, 98, 4)


@pytest.mark.parametrize("version", [1, 2])
def test_ledgers_still_own_their_manifests(tmp_path, version):
    shutil.copy(STORED.with_name(f"v{version}") / "manifests/librispeech.prepared.json", tmp_path)
    Ledger.of(tmp_path, "librispeech").save()
    assert Ledger.of(tmp_path, "librispeech").manifests == ["librispeech_cuts_train.jsonl.gz"]


def test_an_imported_checkpoint_gives_the_features_it_gave():
    features, _ = earful.load(STORED / "imported.pt").extract_features(AUDIO)
    assert_near(features, stored(STORED / "features.pt")["hubert"], relative=1e-3)


@pytest.mark.parametrize(
    ("command", "name", "version"),
    [("pretrain", "hubert", 1), ("finetune", "recogniser", 1), ("pretrain", "hubert", 2)],
)
def test_runs_resume(cli, tmp_path, monkeypatch, command, name, version):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    shutil.copy(STORED.with_name(f"v{version}") / f"{name}.pt", tmp_path)
    monkeypatch.chdir(tmp_path)
    for number, path in enumerate(read_cuts(find_manifests(Path("manifests"))).paths):
        write_audio(Path(path), melody(1, number))
    Path("exp").mkdir()
    shutil.move(f"{name}.pt", "exp/last.pt")
    flags = Path(f"{name}.flags").read_text().split()
    assert "Resuming from exp/last.pt, at update 2" in cli(command, *flags, "--max-updates", 3).out
    if command == "finetune":
        assert cli("transcribe", "exp/last.pt", path).out.startswith(f"{path}\t")


@pytest.mark.parametrize(
    ("changes", "losses"),
    [
        ({}, [166.312, 185.4691, 110.6562, 152.6012]),
        ({"objective": "wav2vec2"}, [163.7952, 178.7388, 109.0736, 138.2195]),
        ({"frontend": "fbank"}, [3754.3738, 4053.7996, 2952.5842, 3268.791]),
    ],
)
def test_the_transformer_has_the_losses_that_it_had_at_e242c7c(changes, losses):
    """With every dropout on, so that a change in the order of the draws shows too."""
    stepper = make_stepper(**dict.fromkeys(NO_DROPOUT, 0.2), **changes)
    for seed, expected in enumerate(losses):
        batch = make_batch(stepper.objective, seed=seed)
        (statistics,) = stepper.update([batch], batch.targets.count, START, 1).statistics
        assert statistics["loss"][0].item() == pytest.approx(expected, rel=1e-5)
