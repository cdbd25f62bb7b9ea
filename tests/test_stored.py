"""What each release stored must open in all later ones. The files in stored/ never change.

stored/v1 has the first checkpoints of version 1, and a folder with those of each release.
"""

import json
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
from earful.config.components import COMPONENTS, Choices
from earful.config.model import ModelSettings, load_recogniser
from earful.config.run import RunConfig, sections
from earful.data.cuts import read_cuts
from earful.data.label_folder import read_labels
from earful.data.manifest import find_manifests
from earful.errors import UserError
from earful.experiment.checkpoint import FORMAT_VERSION, Checkpoint, read_checkpoint
from earful.migrations.checkpoint import upgrade
from earful.prepare.ledger import Ledger
from earful.tasks.resolution import resolve

STORED = Path(__file__).with_name("stored") / "v1"
FOLDERS = ("v1", "v1/e242c7c", "v1/7a55758")
RUNS = [f"{folder}/{name}.pt" for folder in FOLDERS for name in ("hubert", "recogniser")] + ["v2/hubert.pt"]
AUDIO = torch.tensor(melody(0.3), dtype=torch.float32)[None]


@pytest.mark.parametrize("name", ["hubert", "recogniser"])
def test_checkpoints_give_the_features_they_gave(name):
    features, _ = earful.load(STORED / f"{name}.pt").extract_features(AUDIO)
    assert_near(features, stored(STORED / "features.pt")[name])


def test_a_recogniser_without_a_text_rule_keeps_the_old_one():
    recogniser = load_recogniser(read_checkpoint(STORED / "recogniser.pt"), STORED)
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


@pytest.mark.parametrize("file", RUNS)
def test_a_run_resumes_and_gives_the_features_that_its_release_gave(cli, tmp_path, monkeypatch, file):
    """Each release computed resumed-features.pt itself: at update 2, and after resuming to update 4.

    The Zipformer's random draws changed after e242c7c, so 7a55758 made updates 3 and 4 of all recognisers.
    """
    checkpoint = STORED.parent / file
    expected = stored(checkpoint.with_name("resumed-features.pt"))[checkpoint.stem]
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    for number, path in enumerate(read_cuts(find_manifests(Path("manifests"))).paths):
        write_audio(Path(path), melody(1, number))
    Path("exp").mkdir()
    shutil.copy(checkpoint, "exp/last.pt")
    before = earful.load("exp/last.pt").extract_features(AUDIO)[0]
    assert_near(before, expected[2])

    command = "finetune" if checkpoint.stem == "recogniser" else "pretrain"
    flags = Path(f"{checkpoint.stem}.flags").read_text().split()
    cli(command, *flags, "--max-updates", 4)
    after = earful.load("exp/last.pt").extract_features(AUDIO)[0]
    # Two updates move the features little, so it is the move that is compared.
    assert_near(after - before, expected[4] - expected[2], relative=0.02)
    assert stored("exp/last.pt")["settings"] == read_checkpoint(checkpoint)["settings"] | {"max_updates": 4}
    if command == "finetune":
        assert cli("transcribe", "exp/last.pt", path).out.startswith(f"{path}\t")


@pytest.mark.parametrize("folder", FOLDERS)
def test_a_stored_run_keeps_its_architecture_under_another_schedule(tmp_path, folder):
    shutil.copy(STORED.parent / folder / "hubert.pt", tmp_path / "last.pt")
    run = resolve({"preset": "tiny", "scheduler": "cosine", "exp_dir": tmp_path}).run
    assert run.model.backbone.common.normalize_eps == 1e-5


def test_a_run_that_does_not_know_its_sources_weights_knows_its_name(train, finetune, exp, tmp_path):
    for name in ("source", "other"):
        train(tmp_path / name, max_updates=1)
    finetune(pretrained_dir=tmp_path / "source/last.pt", max_updates=1)
    checkpoint = stored(exp / "last.pt")
    del checkpoint["data"]["source"], checkpoint["defaults"]  # As in e242c7c.
    for path in exp.glob("*.pt"):
        torch.save(checkpoint | {"format_version": 1}, path)
    other = finetune(pretrained_dir=tmp_path / "other/last.pt", max_updates=2, fails=True)
    assert "--pretrained-dir" in other.err
    finetune(pretrained_dir=tmp_path / "source/last.pt", max_updates=2)
    assert stored(exp / "last.pt")["progress"]["updates"] == 2


def test_no_setting_or_entry_comes_or_goes_without_a_new_version():
    """If this fails, raise FORMAT_VERSION, add a step to migrations/checkpoint.py, and store a new folder.

    While a version is unreleased, extend its step and its files instead.
    """
    folder = STORED.with_name(f"v{FORMAT_VERSION}")
    today = {"entries": sorted(Checkpoint.__annotations__)}
    parts = {component.settings for table in COMPONENTS.values() for component in table.values()}
    for objective, command in (("hubert", "pretrain"), ("recognition", "finetune")):
        common = set(sections(Choices(objective=objective))) - parts
        today[command] = sorted({name for section in common for name in section.rules()})
    for kind, table in COMPONENTS.items():
        built_in = {
            name: each for name, each in table.items() if each.settings.__module__.startswith("earful.")
        }
        today |= {f"{kind} {name}": sorted(each.settings.rules()) for name, each in built_in.items()}
    assert today == json.loads((folder / "settings.json").read_text())


@pytest.mark.parametrize("file", RUNS)
def test_a_stored_run_has_exactly_todays_settings(file):
    checkpoint = read_checkpoint(STORED.parent / file)
    assert checkpoint["settings"].keys() == RunConfig.of(checkpoint).to_values().keys()


@pytest.mark.parametrize("name", ["conv_pos_stack", "encoder", "decay_vectors"])
def test_a_missing_setting_is_refused_and_does_not_take_todays_default(name):
    checkpoint = read_checkpoint(STORED.with_name("v2") / "hubert.pt")
    del checkpoint["settings"][name]
    with pytest.raises(UserError, match=f"--{name.replace('_', '-')}"):
        ModelSettings.of(checkpoint)


def test_upper_case_cannot_be_chosen_but_a_run_that_chose_it_opens(cli):
    assert "--text-rule" in cli("finetune", "--text-rule", "upper-case", fails=True).err
    checkpoint = stored(STORED / "7a55758/recogniser.pt")
    checkpoint["settings"]["text_rule"] = "upper-case"
    assert RunConfig.of(upgrade(checkpoint)).finetuning.text_rule is None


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
