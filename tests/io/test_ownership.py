"""Earful replaces or deletes only what it made, and nothing that a run needs."""

import gzip
import json
import shutil

import pytest
from kit import assert_same_weights, contents, holding, melody, stored, write_arpa, write_audio, write_talks
from processes import start

from earful.data.manifest import read_manifest_cuts
from earful.io.ownership import OwnFiles


def test_files_beside_the_copies_are_the_users(cli, tree):
    mine = write_audio(tree / "manifests/converted/talks/507f1f77bcf86cd799439011.flac", melody(2))
    mine.with_name("notes.txt").write_text("mine")
    before = contents(mine.parent)
    tree("prepare")
    (tree / "talks/talk0.sph").unlink()
    tree("prepare")
    assert before.items() <= contents(mine.parent).items() and len(contents(mine.parent)) == 4
    mine.rename(mine.with_name("mine.flac"))
    assert "6 cuts" in cli("prepare", tree.root, "--manifest-dir", tree / "manifests").out


@pytest.mark.parametrize(
    ("commands", "file"),
    [
        ("prepare", "manifests/rejected.tsv"),
        ("prepare label", "labels/info.json"),
        ("prepare label", "labels/centroids.npy"),
        ("prepare finetune decode", "decoded/errors.txt"),
        ("prepare finetune extract", "features/talk3.npy"),
        ("prepare finetune report", "report.html"),
        ("prepare bpe", "bpe.model"),
        ("prepare finetune", "finetune/metrics.jsonl"),
    ],
)
def test_a_foreign_file_is_not_replaced(tree, commands, file):
    (tree / file).parent.mkdir(exist_ok=True)
    (tree / file).write_text('{"mine": 1}')
    assert str(tree / file) in tree(*commands.split(), fails=True).err
    assert (tree / file).read_text() == '{"mine": 1}'
    (tree / file).unlink()
    tree(*commands.split()[-1:] * 2)
    if file.startswith(("labels", "decoded", "features")):  # Once ours are gone, their names are free.
        for path in (tree / file).parent.glob("[!.]*"):
            path.unlink()
        (tree / file).write_text('{"mine": 1}')
        assert str(tree / file) in tree(commands.split()[-1], fails=True).err


def test_results_from_before_the_list_of_own_files_are_known_by_their_content(cli, tree):
    average = ("average", tree / "finetune/last.pt", "--out", tree / "average.pt")
    tree("prepare", "label", "bpe", "finetune", "decode", "report")
    cli(*average)
    for record in tree.root.rglob(".earful-files"):
        record.unlink()
    (tree / "talks/talk5.wav").unlink()
    tree("prepare", "bpe", vocab_size=15)
    tree("decode", "report", "label", seed=7)
    cli(*average)
    (tree / "labels/.earful-files").unlink()
    (tree / "labels/info.json").write_text("{")
    tree("label")
    (tree / "report.html").write_text((tree / "report.html").read_text() + "My notes")
    assert "report.html" in tree("report", fails=True).err


@pytest.mark.parametrize("checksums", [True, False])
def test_no_other_corpus_takes_the_place_of_one_that_is_gone(cli, tree, checksums):
    tree("prepare")
    if not checksums:  # As commit e242c7c left it.
        manifest = tree / "manifests/talks_cuts_train.jsonl.gz"
        manifest.write_bytes(
            gzip.compress(gzip.decompress(manifest.read_bytes()).replace(b"audio_check", b""))
        )
        (tree / "manifests/.talks.audit.jsonl").unlink()
    before = contents(tree / "manifests/converted")
    (tree / "talks").rename(tree / "most").joinpath("talk0.sph").unlink()
    write_talks(tree / "alike", first_seed=10)
    tree.corpus = "most"
    assert "talks_cuts_*" in tree("prepare", fails=True).err
    tree.corpus = "alike"  # Without checksums, only the ids and the lengths tell it from the other.
    assert "talks_cuts_" in tree("prepare", fails=not checksums).err
    assert before.items() <= contents(tree / "manifests/converted").items()


def test_a_run_keeps_the_labels_that_it_began_with(tree):
    tree("prepare", "label", "pretrain", exp_dir=tree / "whole", max_updates=4)
    tree("pretrain", "label", seed=7, num_clusters=6)
    assert str(tree / "labels/earlier") in tree("pretrain", max_updates=4).err
    assert_same_weights(tree / "pretrain/last.pt", tree / "whole/last.pt")
    assert "6 clusters" in tree("pretrain", exp_dir=tree / "new").out


def test_relabelling_with_a_model_that_has_moved_on_strands_no_run(tree):
    second = {"label_dir": tree / "second", "exp_dir": tree / "iteration2"}
    for updates in (1, 2):
        tree("prepare", "label", "pretrain", max_updates=updates)
        tree("label", checkpoint=tree / "pretrain/last.pt", label_dir=tree / "second")
        result = tree("pretrain", max_updates=updates, **second)
    assert stored(tree / "iteration2/last.pt")["progress"]["updates"] == 2
    assert str(tree / "second/earlier") in result.err


def test_a_run_keeps_the_bpe_model_that_it_began_with(tree):
    bpe = {"bpe_model": tree / "bpe.model"}
    tree("prepare", "bpe", "finetune", exp_dir=tree / "whole", max_updates=3, **bpe)
    tree("finetune", **bpe)
    tree("bpe", vocab_size=15)
    assert str(tree / "earlier") in tree("finetune", max_updates=3, **bpe).err
    assert_same_weights(tree / "finetune/last.pt", tree / "whole/last.pt")


def test_copies_keep_their_names_when_only_permissions_change(tree):
    tree("prepare")
    before = contents(tree / "manifests/converted")
    for path in tree.root.glob("talks/*"):
        path.chmod(0o664)
    assert "up to date" in tree("prepare").out and contents(tree / "manifests/converted") == before


@pytest.mark.slow
def test_copies_stay_while_a_run_is_alive(tree):
    tree("prepare", "label")
    cuts = read_manifest_cuts(tree / "manifests/talks_cuts_train.jsonl.gz")
    copy_of_talk0 = next(cut.path for cut in cuts if cut.id == "talk0")
    run = start(tree.command("pretrain", max_updates=10**6))
    try:
        while not (tree / "pretrain/status").exists():
            assert run.poll() is None
        (tree / "talks/talk0.sph").unlink()
        shutil.copy(copy_of_talk0, tree / "talks/talk0.flac")  # The same audio, which needs no copy.
        tree("prepare")
        assert len(contents(tree / "manifests/converted")) == 2
    finally:
        run.kill()
        run.communicate()
    (tree / "talks/talk5.wav").unlink()
    tree("prepare")
    assert len(contents(tree / "manifests/converted")) == 1


@pytest.mark.slow
def test_decodings_of_other_inputs_get_folders_of_their_own(tree):
    tree("prepare", "finetune")
    write_talks(tree / "other", first_seed=10)
    tree.corpus = "other"
    tree("prepare", manifest_dir=tree / "more")
    (tree / "again").mkdir()
    manifests = [
        shutil.copy(tree / "manifests/talks_cuts_train.jsonl.gz", tree / "a_cuts_test.jsonl.gz"),
        shutil.copy(tree / "more/other_cuts_train.jsonl.gz", tree / "b_cuts_test.jsonl.gz"),
        shutil.copy(tree / "more/other_cuts_train.jsonl.gz", tree / "again/b_cuts_test.jsonl.gz"),
    ]
    for cuts in manifests * 2:
        tree("decode", cuts=cuts, out_dir=None)
    found = {path.parent.name: json.loads(path.read_text()) for path in tree.root.rglob("scores.json")}
    assert found.keys() == {"test-ctc-greedy_search", "b-test-ctc-greedy_search"}
    assert found["test-ctc-greedy_search"]["settings"]["cuts"] == manifests[0].name
    for folder, text in (("again", "DO RE"), ("more", "FA SOL")):
        tree("decode", cuts=manifests[0], out_dir=None, lm=write_arpa(tree / folder / "lm.arpa", [text]))
    tree("decode", cuts=manifests[0], out_dir=None, lm=write_arpa(tree / "more/lm.arpa", ["LA TI"]))
    assert len(list(tree.root.rglob("scores.json"))) == 4


@pytest.mark.parametrize(
    ("commands", "folder"),
    [("prepare", "manifests"), ("prepare label", "labels"), ("prepare finetune decode", "decoded")],
)
def test_a_second_command_is_kept_out(tree, commands, folder):
    *before, name = commands.split()
    (tree / folder).mkdir()
    with holding(tree / folder / f".{name}.lock"):
        assert str(tree / folder) in tree(*before, name, fails=True).err
    assert not contents(tree / folder)


def test_two_writers_of_one_file_each_leave_it_whole(tmp_path):
    first, second = (OwnFiles(tmp_path, "--out") for _ in range(2))
    with first.replacing(["lm.arpa"]) as scratch, scratch["lm.arpa"].open("w") as file:
        print("the first", end="", file=file, flush=True)
        second.write({"lm.arpa": "the second model"})
        assert (tmp_path / "lm.arpa").read_text() == "the second model"
        file.write(" model")
    assert (tmp_path / "lm.arpa").read_text() == "the first model"
    assert {path.name for path in tmp_path.iterdir()} == {"lm.arpa", ".earful-files"}
