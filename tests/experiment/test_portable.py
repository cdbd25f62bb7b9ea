"""Files that people pass on hold no absolute path."""

import base64
import typing
from pathlib import Path

import pytest
import sentencepiece
from kit import stored

from earful.config.run import all_sections
from earful.experiment.portable import PATH_SETTINGS, portable, without_folders
from earful.text.vocabulary import Vocabulary


def test_every_setting_that_is_a_path_is_shortened_and_no_other():
    kinds = {name: section.kind(name) for section in all_sections() for name in section.rules()}
    paths = {name for name, kind in kinds.items() if Path in (kind, *typing.get_args(kind))}
    assert paths | {"plugin"} == PATH_SETTINGS  # A plug-in may be a module's name too.
    settings = {"keep_signs": "/-", "train_cuts": ["/home/ann/a.jsonl", "m/b.jsonl"], "init_from": None}
    assert portable(settings) == settings | {"train_cuts": ["a.jsonl", "m/b.jsonl"]}


@pytest.mark.parametrize(
    ("path", "kept"),
    [("/home/ann/run/epoch-3.pt", "run/epoch-3.pt"), ("../../ann/mine.pt", "mine.pt"), ("/", ".")],
)
def test_a_path_keeps_only_its_name(path, kept):
    assert without_folders(path) == kept


def test_checkpoints_and_their_average_name_no_folder_and_the_run_resumes(cli, tree, tmp_path):
    tree("prepare", "label", "pretrain")
    flags = {"pretrained_dir": tree / "pretrain/last.pt", "save_every_n": 1}
    tree("finetune", **flags)
    said = tree("finetune", max_updates=2, **flags)
    assert "Resuming" in said.out and "-dir" not in said.err
    cli("average", *tree.root.glob("finetune/checkpoint-*.pt"), "--out", tree / "mean.pt")
    cli("export", tree / "mean.pt", tree / "hf")
    cli("import", tree / "hf", tree / "back.pt")
    files = [*tree.root.rglob("*.pt"), *tree.root.glob("hf/*")]
    assert len(files) > 10 and not [path for path in files if bytes(tmp_path.parent) in path.read_bytes()]
    assert "finetune/checkpoint-2.pt" in stored(tree / "mean.pt")["averaged"]


def test_a_bpe_model_from_elsewhere_loses_the_paths_of_its_training(save, tmp_path):
    (text := tmp_path / "text.txt").write_text("DO RE MI\nFA SOL LA\n")
    options = {"input": text, "model_prefix": tmp_path / "bpe", "vocab_size": 15, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(**options, hard_vocab_limit=False)
    theirs = Vocabulary.of_bpe_model(tmp_path / "bpe.model")
    ours = Vocabulary.of_stored(stored(save(theirs, objective="recognition"))["data"]["vocabulary"])
    assert [bytes(tmp_path) in base64.b64decode(each.bpe_model) for each in (theirs, ours)] == [True, False]
    assert (ours.identity, ours.encode("SOL MI")) == (theirs.identity, theirs.encode("SOL MI"))
