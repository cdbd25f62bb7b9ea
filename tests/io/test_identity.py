"""Data is known by its content, and each remedy that a message names works."""

import gzip
import json
import os
import shutil

import pytest
import soundfile
from kit import assert_same_weights, contents, melody, stored, write_audio, write_talks

from earful.data import index, label_folder
from earful.data.cuts import read_cuts
from earful.data.manifest import find_manifests
from earful.io.identity import digest_of, stamp


def swap(first, second):
    content = first.read_bytes()
    second.replace(first)
    second.write_bytes(content)


def ids(tree):
    cuts = read_cuts(find_manifests(tree / "manifests"))
    return dict(zip(cuts.ids, cuts.numbers("group_key").tolist(), strict=True))


def test_swapped_audio_does_not_take_the_stale_labels(tree):
    tree("prepare", "label", "pretrain", "finetune")
    swap(tree / "talks/talk2.wav", tree / "talks/talk3.wav")
    message = tree("prepare", "pretrain", exp_dir=tree / "new", fails=True).err
    assert "talk2" in message and "`earful label`" in message
    tree("label", "pretrain", exp_dir=tree / "new")
    assert str(tree / "labels/earlier") in tree("pretrain", max_updates=2, fails=True).err
    assert str(tree / "finetune") in tree("finetune", max_updates=2, fails=True).err
    swap(tree / "talks/talk2.wav", tree / "talks/talk3.wav")
    assert "Resuming" in tree("prepare", "pretrain", max_updates=2).out


def test_the_same_samples_in_another_container_are_the_same_audio(tree):
    tree("prepare", "label", "pretrain")
    for path in tree.root.glob("talks/*.wav"):
        write_audio(path.with_suffix(".flac"), soundfile.read(path, dtype="int16")[0])
        path.unlink()
    assert "Resuming" in tree("prepare", "pretrain", max_updates=2).out


def test_new_times_do_not_start_the_labelling_again(tree):
    tree("prepare", "label")
    before = contents(tree / "labels")
    for path in tree.root.rglob("*"):
        os.utime(path, (1e9, 1e9))
    assert "up to date" in tree("prepare", "label").out and contents(tree / "labels") == before
    write_audio(tree / "talks/talk2.wav", melody(2.5, 99))
    os.utime(tree / "talks/talk2.wav", (1e9, 1e9))
    assert "Fitting" in tree("label").out
    assert "up to date" in tree("pretrain", "prepare", "label").out
    tree("pretrain", exp_dir=tree / "new")


def test_labels_that_know_their_audio_by_its_times_stay_unless_it_is_touched(tree):
    """As commit e242c7c wrote them."""
    tree("prepare", "label")
    info = tree / "labels/info.json"
    today = json.loads(info.read_text())
    paths = read_cuts(find_manifests(tree / "manifests")).paths
    by_time = digest_of(stamp(path)[:2] for path in paths)
    for touched in (False, True):
        info.write_text(json.dumps(today | {"source": today["source"] | {"audio": by_time}}))
        if touched:
            os.utime(paths[0], (1e9, 1e9))
        assert ("Fitting" in tree("label").out) == touched
        assert json.loads(info.read_text()) == today


def zero_most(content):
    return content[: len(content) // 4].ljust(len(content), b"\0")


@pytest.mark.parametrize(
    ("file", "damage", "user", "remedy"),
    [
        ("manifests/talks_cuts_train.jsonl.gz", lambda content: content[:-30], "pretrain", "prepare"),
        ("labels/labels.bin", zero_most, "pretrain", "label"),
        ("labels/index.json", lambda content: b"[" * 50_000, "pretrain", "label"),
        ("labels/info.json", lambda content: b"", "pretrain", "label"),
        ("labels/centroids.npy", lambda content: content[:200], "extract", "label"),
        ("labels/centroids.npy", zero_most, "extract", "label"),
        ("bpe.model", lambda content: content[:50], "finetune", "bpe"),
    ],
)
def test_damage_is_named_and_its_remedy_mends_it(tree, file, damage, user, remedy):
    flags = {
        "extract": {"label_dir": tree / "labels", "checkpoint": None},
        "finetune": {"bpe_model": tree / "bpe.model"},
    }.get(user, {})
    tree("prepare", "label", "bpe", user, **flags)
    whole = (tree / file).read_bytes()
    (tree / file).write_bytes(damage(whole))
    assert remedy in tree(user, fails=True, **flags).err.rpartition(". ")[2].lower()
    tree(remedy, user, **flags)
    assert (tree / file).read_bytes() == whole


def test_a_damaged_copy_is_made_again(tree):
    tree("prepare")
    before = contents(tree / "manifests/converted")
    for path in tree.root.glob("manifests/converted/*/*"):
        path.write_bytes(zero_most(path.read_bytes()))
    tree("prepare")
    assert contents(tree / "manifests/converted") == before


def test_large_labels_are_verified_again_when_they_are_touched(tree, monkeypatch):
    monkeypatch.setattr(label_folder, "_ALWAYS_VERIFIED", 0)
    tree("prepare", "label", "pretrain")
    assert (tree / "labels/.index").exists()
    (path := tree / "labels/labels.bin").write_bytes(zero_most(path.read_bytes()))
    assert "are damaged" in tree("pretrain", fails=True).err


def test_a_damaged_index_is_built_again(tree, monkeypatch):
    monkeypatch.setattr(index, "_WORTH_KEEPING", 0)
    tree("prepare")
    before = ids(tree)
    for path in tree.root.glob("manifests/.index-*[!k]"):
        content = path.read_bytes()
        path.write_bytes(bytes(len(content) - 1100) + content[-1100:])
    assert ids(tree) == before and path.read_bytes() == content


@pytest.mark.parametrize("layout", ["folder", "list beside the audio", "two lists", "overlap", "renamed"])
@pytest.mark.slow
def test_a_moved_tree_resumes(cli, tree, layout):
    write_talks(tree / "talks/more", first_seed=10)
    files = sorted(path.relative_to(tree.root) for path in tree.root.glob("talks/**/*.[ws]??"))
    lists = {
        "list beside the audio": [files],
        "two lists": [files[:6], files[6:]],
        "overlap": [files, files[:4]],
    }.get(layout, [])
    (tree / "lists").mkdir()
    for number, paths in enumerate(lists):
        (tree / f"lists/{number}.csv").write_text("".join(["path\n", *(f"../{path}\n" for path in paths)]))

    def prepare():
        sources = sorted(tree.root.glob("lists/*")) or [tree / tree.corpus]
        cli("prepare", *sources, "--manifest-dir", tree / "manifests")

    prepare()
    tree("label", "pretrain", "pretrain", exp_dir=tree / "whole", max_updates=4)
    before = ids(tree)
    tree.move()
    if layout == "renamed":
        tree.corpus = (tree / "talks").rename(tree / "lectures").name
    assert "`earful prepare`" in tree("pretrain", max_updates=4, fails=True).err
    if layout == "renamed":  # As its refusal asks, and with the copies under the old name.
        for path in tree.root.glob("manifests/talks[._]*"):
            path.unlink()
        shutil.rmtree(tree / "manifests/converted/talks")
    prepare()
    assert "up to date" in tree("label").out and ids(tree) == before and len(before) >= 12
    tree("pretrain", max_updates=4)
    assert_same_weights(tree / "pretrain/last.pt", tree / "whole/last.pt")
    assert len(contents(tree / "manifests/converted")) == 4 + 2 * (layout == "overlap")
    shutil.rmtree(tree / "manifests")
    prepare()
    assert ids(tree) == before


@pytest.mark.parametrize("former_id", ["/old/place/talks/{}.wav", "{}-0123abcd"])
def test_ids_of_e242c7c_that_came_from_absolute_paths_stay(cli, tree, former_id):
    names = ["more/talk2", "talk2"]
    write_talks(tree / "talks/more", first_seed=10)
    (tree / "lists").mkdir()
    rows = [f"../talks/{name}.wav,{'talk2' * ('-' in former_id)}\n" for name in names]
    (tree / "lists/all.csv").write_text("".join(["path,id\n", *rows]))
    command = ("prepare", tree / "lists/all.csv", "--manifest-dir", tree / "manifests")
    cli(*command)
    (manifest,) = find_manifests(tree / "manifests")
    cuts = [json.loads(line) for line in gzip.decompress(manifest.read_bytes()).splitlines()]
    for number, (cut, name) in enumerate(zip(cuts, names, strict=True)):
        del cut["custom"]
        cut["id"] = former_id.format(name) if "/" in former_id else f"talk2-{number}123abcd"
        cut["recording"]["id"] = f"/old/place/talks/{name}.wav"
    manifest.write_bytes(gzip.compress("\n".join(map(json.dumps, cuts)).encode()))
    before = ids(tree)
    cli(*command)
    assert ids(tree) == before and read_cuts([manifest]).audio_identity()


def test_a_source_model_is_known_by_its_weights(tree):
    tree("prepare", "label", "pretrain", "pretrain", exp_dir=tree / "other", seed=1)
    tree("finetune", pretrained_dir=tree / "pretrain/last.pt")
    tree.move()
    (tree / "pretrain").rename(tree / "renamed")
    assert "Resuming" in tree("prepare", "finetune", pretrained_dir=tree / "renamed", max_updates=2).out
    message = tree("finetune", pretrained_dir=tree / "other", max_updates=3, fails=True).err
    assert "--pretrained-dir" in message and "renamed" in message
    os.utime(tree / "renamed/last.pt", (2e9, 2e9))
    assert str(tree / "renamed") not in tree("finetune", pretrained_dir=tree / "renamed", max_updates=3).err
    shutil.copy(tree / "other/last.pt", tree / "renamed/last.pt")
    assert str(tree / "renamed") in tree("finetune", pretrained_dir=tree / "renamed", max_updates=4).err
    assert stored(tree / "finetune/last.pt")["progress"]["updates"] == 4


def test_moved_refuses_any_other_change(tree):
    tree("prepare")
    tree.move()
    tree("prepare", moved=True)
    before = (tree / "manifests/talks_cuts_train.jsonl.gz").read_bytes()
    write_talks(tree / "february/talks", first_seed=10)
    tree.corpus = "february/talks"
    assert "6 cuts differ" in tree("prepare", moved=True, fails=True).err
    assert (tree / "manifests/talks_cuts_train.jsonl.gz").read_bytes() == before
