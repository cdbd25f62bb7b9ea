"""Nothing that exists only in a manifest folder is deleted or replaced."""

import os
import shutil
import tarfile
from pathlib import Path

import lhotse
import numpy as np
import pytest
from kit import contents, holding, melody, notes, write_audio, write_talks

from earful.data.manifest import READERS_LOCK, Transcribed, find_manifests, read_manifest_cuts
from earful.prepare import packing
from earful.prepare.manifests import split_of


@pytest.fixture
def cuts(cli, tmp_path):
    """Prepare, and return all that the manifests say, apart from where the audio lies."""

    def run(*arguments, into="out"):
        run.output = cli("prepare", *arguments, "--manifest-dir", tmp_path / into)
        found = [(path, cut) for path in find_manifests(tmp_path / into) for cut in read_manifest_cuts(path)]
        assert all(Path(cut.path.partition("#")[0]).exists() for _, cut in found)
        return sorted((cut._replace(path=""), split_of(path.name)) for path, cut in found)

    return run


def sphere(path, seed):
    """It gets a converted copy."""
    return write_audio(path, melody(1, seed), format="NIST")


def write_list(path, *rows):
    path.write_text("\n".join(rows))
    return path


def copies(folder):
    return [*folder.glob("converted/*/*"), *folder.glob("packed/*/*")]


def test_a_run_resumes_after_a_source_is_deleted(tree):
    tree("prepare", "finetune")
    (tree / "talks/talk0.sph").unlink()
    for _ in range(2):
        assert "talk0.sph" in tree("prepare").err
    assert "Resuming" in tree("finetune", max_updates=2).out


@pytest.mark.parametrize("pack", [0, 1])
@pytest.mark.parametrize("loss", ["deleted", "emptied", "split", "all"])
def test_the_last_copy_keeps_its_cuts(cuts, tmp_path, loss, pack):
    files = [
        sphere(tmp_path / f"talks/{split}/{name}.sph", seed)
        for seed, (split, name) in enumerate([("train", "a"), ("train", "b"), ("test", "a")])
    ]
    for file in files:
        file.with_suffix(".txt").write_text(f"DO {file.parent.name}")
    before = cuts(tmp_path / "talks", "--pack", pack)
    if loss == "deleted":
        files[2].unlink()
    elif loss == "emptied":
        files[2].write_bytes(b"")
    else:
        shutil.rmtree(files[2].parent if loss == "split" else tmp_path / "talks")
    assert cuts(tmp_path / "talks") == before and str(files[2]) in cuts.output.err
    (tmp_path / "out").rename(tmp_path / "moved")
    assert cuts(tmp_path / "talks", into="moved") == before


def test_deleting_the_last_copy_drops_its_cuts(cuts, tmp_path):
    talks = write_talks(tmp_path / "talks")
    before = cuts(talks)
    (talks / "talk0.sph").unlink()
    (talks / "talk0.txt").unlink()
    cuts(talks)
    Path(notes(tmp_path / "out", "repaired")["talk0.sph"].partition("(")[2].rstrip(")")).unlink()
    assert cuts(talks) == before[1:] and not cuts.output.err


def test_a_list_drops_a_cut_whose_source_is_there_and_corrects_one_whose_source_is_gone(cuts, tmp_path):
    files = [sphere(tmp_path / f"{name}.sph", seed) for seed, name in enumerate("abc")]
    cuts(path := write_list(tmp_path / "talks.csv", "path,text", "a.sph,A", "b.sph,B", "c.sph,C"))
    files[0].unlink()
    found = cuts(write_list(path, "path,text", "a.sph,AH", "b.sph,B"))
    assert [cut.text for cut, _ in found] == ["AH", "B"] and len(copies(tmp_path / "out")) == 2
    assert not notes(tmp_path / "out")


def test_the_audio_of_a_changed_source_is_set_aside_for_its_run(tree):
    tree("prepare", "finetune")
    write_audio(tree / "talks/talk0.sph", melody(2.5, 99), format="NIST")
    message = tree("prepare").err
    (earlier,) = (tree / "manifests/earlier").iterdir()
    assert "talk0.sph" in message and f"--manifest-dir {earlier}" in message
    tree("prepare")
    assert "Resuming" in tree("finetune", manifest_dir=earlier, max_updates=2).out
    assert len(copies(tree / "manifests")) == 3
    shutil.rmtree(earlier)
    tree("prepare")
    assert len(copies(tree / "manifests")) == 2


@pytest.mark.parametrize("lost", ["talks_cuts_train.jsonl.gz", ".talks.originals.jsonl"])
def test_the_last_copy_outlasts_the_loss_of_one_record(cuts, tmp_path, lost):
    cuts(talks := write_talks(tmp_path / "talks"))
    before = contents(tmp_path / "out/converted")
    (talks / "talk0.sph").unlink()
    (tmp_path / "out" / lost).unlink()
    for _ in range(2):
        cuts(talks)
        assert contents(tmp_path / "out/converted") == before and "copies" in cuts.output.err


@pytest.mark.parametrize("first", ["alone", "with the other", "before a third", "deleted"])
def test_a_namesake_replaces_nothing(cli, cuts, tmp_path, first):
    north, south = (write_talks(tmp_path / f"{seed}/talks", seed) for seed in (0, 10))
    cuts(north, *[south] * (first == "with the other"))
    if first == "before a third":
        cuts(sphere(tmp_path / "20/talks/test/a.sph", 20).parent)
    elif first == "deleted":
        shutil.rmtree(north)
    before = contents(tmp_path / "out")
    message = cli("prepare", south, "--manifest-dir", tmp_path / "out", fails=True).err
    assert str(north) in message and before.items() <= contents(tmp_path / "out").items()
    if first == "deleted":
        (tmp_path / "out/talks_cuts_train.jsonl.gz").unlink()
    sources = [south] if first == "deleted" else [north, south]
    assert sum(split.startswith("train") for _, split in cuts(*sources)) == 6 * len(sources)


def test_a_source_replaces_its_own_manifests_and_no_others(cuts, tmp_path):
    write_talks(talks := tmp_path / "talks")
    train = write_list(talks / "train.csv", "path", "talk2.wav", "talk3.wav")
    cuts(train, write_list(talks / "test.csv", "path", "talk4.wav"))
    found = cuts(write_list(train, "path", "talk5.wav"))
    assert [(cut.id, split[:4]) for cut, split in found] == [("talk4", "test"), ("talk5", "trai")]


def test_a_copy_of_a_corpus_may_replace_it_but_not_without_its_transcripts(cli, cuts, tmp_path):
    before = cuts(talks := write_talks(tmp_path / "talks"))
    bare = shutil.copytree(talks, tmp_path / "bare/talks", ignore=shutil.ignore_patterns("*.txt"))
    assert "6 transcripts" in cli("prepare", bare, "--manifest-dir", tmp_path / "out", fails=True).err
    assert cuts(shutil.copytree(talks, tmp_path / "fast/talks")) == before


@pytest.fixture
def calls(tmp_path):
    """Timed segments on both channels and in two splits, and a file that is packed as a converted copy."""
    sides = np.stack([melody(4, seed, 22_050) for seed in range(2)], 1)
    call = lhotse.Recording.from_file(write_audio(tmp_path / "calls/call.wav", sides, 22_050)).to_cut()
    for split, spans in {"train": [(0, 0.1), (1, 0.3)], "test": [(1, 2.5)]}.items():
        parts = [
            call.to_mono()[side].truncate(offset=at, duration=1.2).with_id(f"{side}-{at}")
            for side, at in spans
        ]
        for part in parts:
            fields = {"text": f"SAID {part.id}", "speaker": f"side {part.channel}", "language": "cy"}
            part.supervisions = [lhotse.SupervisionSegment(part.id, "call", 0, 1.2, part.channel, **fields)]
        lhotse.CutSet(parts).to_file(tmp_path / f"calls/calls_cuts_{split}.jsonl")
    long = write_audio(tmp_path / "calls/long.mp3", melody(61, 2, 8000), 8000, format="MP3")
    write_list(tmp_path / "calls/calls.csv", "path,text,start,end", f"{long},DO,1,2.5", f"{long},RE,59,60.5")
    return sorted((tmp_path / "calls").glob("calls*"))


@pytest.mark.parametrize("described", [True, False], ids=["today's", "of 7a55758"])
def test_packs_give_the_cuts_of_their_source(cuts, calls, tmp_path, monkeypatch, described):
    with monkeypatch.context() as patch:
        if not described:
            patch.setattr(packing, "describe_cuts", lambda pieces: "")
        before = cuts(*calls, "--pack", "--split", "calls.csv=train")
    assert [cut.channel for cut, _ in before if cut.speaker] == [0, 1, 1] and len(before) == 5
    shutil.rmtree(tmp_path / "calls")
    packs = tmp_path / "out/packed/calls"
    assert cuts(packs, into="other") == before == cuts(packs) == cuts(packs / "*.tar")
    elsewhere = shutil.move(packs, tmp_path / "calls")
    assert cuts(elsewhere, into="fresh" if described else "out") == before


def test_packs_keep_the_name_of_their_corpus(prepare, tmp_path):
    sphere(tmp_path / "data/a.sph", 0)
    names = prepare(tmp_path / "data", "--pack").splits.keys()
    (packs,) = (tmp_path / "out/packed").iterdir()
    assert prepare(packs).splits.keys() == names


def test_a_stored_pack_gives_its_cuts(cuts):
    ((cut, split),) = cuts(Path(__file__).parents[1] / "stored/v3/packs")
    assert (cut.id, cut.text, cut.start, cut.samples, split) == ("one", "DO RE", 1600, 8000, "dev")
    ((cut, _),) = cuts(Path(__file__).parents[1] / "stored/v4/packs", into="later")
    assert (cut.text, cut.transcript) == ("DO RE", Transcribed.AUTOMATIC)


@pytest.mark.parametrize("change", ["touched", "cut off", "corrected"])
def test_stale_packs_give_no_clip_twice(cuts, tmp_path, change):
    talks, shard = write_talks(tmp_path / "files"), tmp_path / "talks/train-0.tar.gz"

    def write_shard():
        shard.parent.mkdir(exist_ok=True)
        with tarfile.open(shard, "w:gz", compresslevel=1) as tar:
            tar.add(talks, "")

    write_shard()
    packs = tmp_path / "out/packed/talks"
    expected = cuts(shard.parent, "--pack")
    if change == "corrected":
        (talks / "talk5.txt").write_text("TI")
        expected[5] = expected[5][0]._replace(text="TI"), "train"
        write_shard()
    os.truncate(shard, shard.stat().st_size // (2 if change == "cut off" else 1))
    os.utime(shard, (1e9, 1e9))
    with holding(tmp_path / "out" / READERS_LOCK, "LOCK_SH"):
        assert cuts(shard.parent) == expected
        assert len([*packs.iterdir()]) == (2 if change == "touched" else 3)
    assert cuts(packs, into="other") == expected
    assert cuts(shutil.copytree(packs, tmp_path / "copy/talks"), into="fresh") == expected
    assert cuts(shard.parent) == expected and len(copies(tmp_path / "out")) == 2 + (change == "cut off")
    assert cuts(packs) == expected


def test_too_few_usable_hours_fail(prepare, tmp_path):
    for number in range(4):
        write_audio(tmp_path / f"audio/{number}.wav", melody(1, number))
    write_audio(tmp_path / "audio/silent.wav", np.zeros(30 * 16_000))
    assert "0.6 min" in prepare(tmp_path / "audio", fails=True).err
    rows = [f"{number}.wav,1" for number in range(4)]
    path = write_list(tmp_path / "audio/all.csv", "path,duration", *rows, "gone.wav,600")
    assert "10.1 min" in prepare(path, fails=True).err
    assert len(prepare(path, "--min-usable", 0.005).cuts) == 4


@pytest.mark.parametrize("pack", [0, 1])
def test_a_renamed_corpus_is_not_trained_on_twice(cli, cuts, tmp_path, pack):
    before = cuts(write_talks(tmp_path / "talks"), "--pack", pack)
    renamed = (tmp_path / "talks").rename(tmp_path / "lectures")
    message = cli("prepare", renamed, "--manifest-dir", tmp_path / "out", fails=True).err
    assert "talks_cuts_*" in message and not list(tmp_path.glob("out/lectures_cuts_*"))
    for path in tmp_path.glob("out/talks[._]*"):
        path.unlink()
    assert cuts(renamed) == before


def test_packs_outlast_the_audio_of_a_folder_that_stays(cuts, tmp_path):
    before = cuts(talks := write_talks(tmp_path / "talks"), "--pack")
    for path in talks.glob("*.[ws]??"):
        path.unlink()
    assert cuts(talks) == before


def test_a_last_copy_takes_the_split_that_its_list_now_gives(cuts, tmp_path):
    files = [sphere(tmp_path / f"{name}.sph", seed) for seed, name in enumerate("ab")]
    cuts(path := write_list(tmp_path / "talks.csv", "path,split", "a.sph,train", "b.sph,train"))
    files[1].unlink()
    found = cuts(write_list(path, "path,split", "a.sph,train", "b.sph,test"))
    assert [(cut.id, split) for cut, split in found] == [("a", "train"), ("b", "test")]


def test_the_packs_of_another_manifest_folder_are_no_part_of_the_corpus(cuts, tmp_path):
    before = cuts(talks := write_talks(tmp_path / "talks"), "--pack", into="talks/first")
    assert cuts(talks, into="talks/second") == before == cuts(talks)


def test_a_test_set_does_not_become_training_data(cli, cuts, tmp_path):
    for seed, folder in enumerate("ab"):
        sphere(tmp_path / f"talks/{folder}/{seed}.sph", seed)
    before = cuts(tmp_path / "talks", "--split", "b=test")
    manifest = tmp_path / "out/talks_cuts_test.jsonl.gz"
    assert (
        str(manifest) in cli("prepare", tmp_path / "talks", "--manifest-dir", manifest.parent, fails=True).err
    )
    assert cuts(tmp_path / "talks", "--split", "b=test") == before
    manifest.unlink()
    assert {split for _, split in cuts(tmp_path / "talks")} == {"train"}


def test_a_test_segment_that_is_rejected_is_still_held_out(cuts, tmp_path):
    for seed, name in enumerate("ab"):
        write_audio(tmp_path / f"{name}.wav", melody(2, seed))
    rows = ["a.wav,0,2,train", "b.wav,0,2,train", "a.wav,0,3,test"]
    found = cuts(write_list(tmp_path / "talks.csv", "path,start,end,split", *rows))
    assert [cut.recording for cut, _ in found] == ["b"]


def test_a_copy_under_a_former_name_is_not_taken_for_changed_audio(cuts, tmp_path):
    first = cuts(write_talks(tmp_path / "talks"))
    (manifest,) = find_manifests(tmp_path / "out")
    old = lhotse.load_manifest(manifest).to_eager()
    for number, cut in enumerate(old):
        cut.custom, source = None, cut.recording.sources[0]
        if "converted" in source.source:
            source.source = str(Path(source.source).rename(Path(source.source).with_stem(f"{number:024}")))
    old.to_file(manifest)
    assert cuts(tmp_path / "talks") == first
    assert not (tmp_path / "out/earlier").exists()
