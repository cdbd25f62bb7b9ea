"""Held-out audio among the training cuts of manifests from elsewhere, which say nothing of their content."""

import shutil

import lhotse
import numpy as np
import pytest
import soxr
from kit import syllables, telephone, write_audio

from earful import UserError
from earful.audio.landmarks import LandmarkIndex, fingerprint_of
from earful.audio.reading import Clip
from earful.data.leaks import find_leaks
from earful.data.splits import SplitConfig, SplitRules, read_splits
from earful.experiment.scores import read_scores

COPIES = {
    "other.flac": lambda path, audio: write_audio(path, audio),
    "lossy.mp3": lambda path, audio: write_audio(path, soxr.resample(audio, 16_000, 44_100), 44_100),
    "phone.wav": lambda path, audio: write_audio(path, soxr.resample(audio, 16_000, 8000) / 9, 8000),
    "padded.ogg": lambda path, audio: write_audio(path, np.pad(audio, (2112, 900))),
    "stereo.wav": lambda path, audio: write_audio(path, np.stack([audio, audio], 1)),
    "line.wav": lambda path, audio: write_audio(path, telephone(audio), 8000, subtype="ULAW"),
    "excerpt.wav": lambda path, audio: write_audio(path, audio[20_001:36_000]),
    "call.wav": lambda path, audio: write_audio(path, np.stack([audio, syllables(3, 99)], 1)),
}


def whole(path):
    return lhotse.Recording.from_file(path).to_cut().with_id(path.stem)


def manifest(path, *cuts):
    lhotse.CutSet(list(cuts)).to_file(path)
    return path


def leaking(train, held_out):
    return {leak.cut: leak.held_out for leak in find_leaks([train], [held_out])}


def test_copies_are_found_and_other_audio_of_the_same_length_is_not(tmp_path):
    test = [write_audio(tmp_path / f"test{seed}.wav", syllables(3, seed)) for seed in range(len(COPIES))]
    copies = [write(tmp_path / name, syllables(3, seed)) for seed, (name, write) in enumerate(COPIES.items())]
    others = [write_audio(tmp_path / f"own{seed}.wav", syllables(3, seed)) for seed in range(10, 20)]
    # The same loudness at every moment, so only the waveform tells it apart.
    signs = np.random.default_rng(0).choice([-1, 1], 48_000)
    others.append(write_audio(tmp_path / "twin.wav", signs * syllables(3, 0)))
    train = manifest(tmp_path / "train.jsonl", *map(whole, copies + others))
    found = leaking(train, manifest(tmp_path / "test.jsonl", *map(whole, test)))
    assert found == {copy.stem: original.stem for copy, original in zip(copies, test, strict=True)}


def found_among(tmp_path, train, test):
    """Each side has audio by its id."""
    sides = (
        manifest(tmp_path / name, *(whole(write_audio(tmp_path / f"{id}.wav", side[id])) for id in side))
        for name, side in {"train.jsonl": train, "test.jsonl": test}.items()
    )
    return {(leak.cut, leak.held_out) for leak in find_leaks(*([side] for side in sides))}


def test_every_clip_inside_a_long_cut_is_found_beside_a_jingle_that_many_have(tmp_path):
    jingle, clips = syllables(2, 50), {f"clip{n}": syllables(length, n) for n, length in enumerate([1, 0.3])}
    test = {f"show{n}": np.concatenate([jingle, syllables(1, 60 + n)]) for n in range(5)} | clips
    talk = np.concatenate([jingle, np.zeros(500_001), *clips.values(), syllables(1, 70)])
    assert found_among(tmp_path, {"talk": talk}, test) == {("talk", "clip0"), ("talk", "clip1")}


def test_a_long_stretch_leaks_though_it_is_a_small_part_of_both_cuts(tmp_path):
    first, second = (np.insert(syllables(8, seed), 40_001 * seed, syllables(12)) for seed in (1, 2))
    assert found_among(tmp_path, {"a": first}, {"b": second}) == {("a", "b")}


BUZZ = sum(np.sin(np.arange(12 * 16_000) * k * np.pi / 160 + k * k) for k in range(1, 60, 2)) / 500
SHARED = {
    "silence": lambda audio: np.pad(audio, 80_000),
    "hum": lambda audio: np.pad(audio, (160_000, 16_000)) + BUZZ,
    "jingle": lambda audio: np.concatenate([syllables(3, 50), audio, audio, syllables(3, 50)]),
}


@pytest.mark.parametrize("kind", SHARED)
def test_what_distinct_recordings_share_is_no_leak(tmp_path, kind):
    other, held = (SHARED[kind](syllables(1, seed)) for seed in (1, 2))
    assert found_among(tmp_path, {"other": other, "copy": held / 2}, {"held": held}) == {("copy", "held")}


def test_audio_that_the_index_has_many_times_costs_no_more(tmp_path):
    fingerprint = fingerprint_of(Clip(str(write_audio(tmp_path / "a.wav", syllables(1))), 16_000))
    few, many = (len(list(LandmarkIndex([fingerprint] * n).candidates(fingerprint))) for n in (10, 2000))
    assert few == 10 and many < 100


@pytest.mark.parametrize("name", ["call.wav", "copy.flac"])
def test_of_one_recording_only_the_held_out_time_and_channel_leak(tmp_path, name):
    sides = np.stack([syllables(12, 0), syllables(12, 1)], 1)

    def part(file, id, start, seconds, channel):
        recording = lhotse.Recording.from_file(write_audio(tmp_path / file, sides))
        return lhotse.MonoCut(id, start, seconds, channel, recording=recording)

    test = manifest(tmp_path / "test.jsonl", part("call.wav", "held", 4, 3, 0))
    parts = {"before": (0, 4.02, 0), "into": (2, 3, 0), "other side": (4, 3, 1), "after": (7, 5, 0)}
    train = manifest(tmp_path / "train.jsonl", *(part(name, id, *place) for id, place in parts.items()))
    assert leaking(train, test) == {"into": "held"}


@pytest.mark.parametrize("split", ["test-clean", "dev", "TEST", "eval2000"])
def test_training_refuses_a_leak_unless_the_run_began_with_it(tmp_path, split, caplog):
    cuts = [whole(write_audio(tmp_path / f"{number}.wav", syllables(3, number % 4))) for number in range(5)]
    manifest(tmp_path / "x_cuts_train.jsonl", *cuts[:4])
    held_out = manifest(tmp_path / f"y_cuts_{split}.jsonl", cuts[4])
    with pytest.raises(UserError, match=r"1 cuts of x_cuts_train.jsonl .* 0 \(as 4\)"):
        read_splits(SplitConfig(tmp_path))
    read_splits(SplitConfig(tmp_path), rules=SplitRules(refuses_bad_splits=False))
    assert "publish no WER" in caplog.text
    manifest(held_out, whole(write_audio(tmp_path / "new.wav", syllables(3, 9))))
    assert read_splits(SplitConfig(tmp_path))


@pytest.mark.parametrize("name", ["y_cuts_heldout", "test_cuts", "y_cuts_tst-COMMON", "cuts_valid"])
def test_a_held_out_manifest_is_known_by_the_one_rule_for_splits(tmp_path, name):
    cuts = [whole(write_audio(tmp_path / f"{number}.wav", syllables(3, number))) for number in range(3)]
    manifest(tmp_path / "test-drive_cuts_train.jsonl", *cuts)
    assert read_splits(SplitConfig(tmp_path))
    manifest(tmp_path / f"{name}.jsonl", cuts[0])
    with pytest.raises(UserError, match=r"0 \(as 0\)"):
        read_splits(SplitConfig(tmp_path))


@pytest.mark.parametrize("name", ["test-clean_cuts_train.jsonl", "x_cuts_train-dev.jsonl"])
def test_a_training_manifest_with_a_held_out_name_must_be_asked_for(tmp_path, name):
    cuts = [whole(write_audio(tmp_path / f"{number}.wav", syllables(3, number))) for number in range(3)]
    path = manifest(tmp_path / name, *cuts)
    with pytest.raises(UserError, match=name):
        read_splits(SplitConfig(tmp_path))
    assert read_splits(SplitConfig(tmp_path, train_cuts=(path,)))


@pytest.mark.slow
def test_a_run_that_has_begun_resumes_when_a_leak_comes_to_light(train, tmp_path):
    cuts = [whole(write_audio(tmp_path / f"{number}.wav", syllables(3, number))) for number in range(3)]
    manifest(tmp_path / "x_cuts_train.jsonl", *cuts)
    train(objective="wav2vec2", manifest_dir=tmp_path, max_updates=1)
    manifest(tmp_path / "x_cuts_test.jsonl", cuts[0])
    assert "publish no WER" in train(objective="wav2vec2", manifest_dir=tmp_path, max_updates=2).err


def test_held_out_speech_is_no_noise(train, tmp_path):
    cut = whole(write_audio(tmp_path / "held.wav", syllables(3, 40)))  # The corpus has the melodies 0 to 23.
    noise, valid = (manifest(tmp_path / name, cut) for name in ("babble.jsonl", "valid.jsonl"))
    flags = {"objective": "wav2vec2", "noise_cuts": noise, "valid_cuts": valid, "dry_run": True}
    assert "--noise-cuts" in train(fails=True, **flags).err


def test_a_wer_on_audio_of_pretraining_or_fine_tuning_is_marked(cli, train, finetune, exp, tmp_path):
    for split, seeds in {"train": (40, 41, 42), "test": (40, 47), "dev": (48,)}.items():
        for seed in seeds:
            write_audio(tmp_path / split / f"{seed}.flac", syllables(3, seed))
            (tmp_path / split / f"{seed}.txt").write_text("DO RE")
        cli("prepare", tmp_path / split, "--manifest-dir", tmp_path / f"m-{split}")
    train(tmp_path / "source", objective="wav2vec2", manifest_dir=tmp_path / "m-train", max_updates=1)
    finetune(pretrained_dir=tmp_path / "source/last.pt", max_updates=1)
    shutil.rmtree(tmp_path / "m-train")
    for split, count in (("test", 1), ("dev", 0)):
        (cuts,) = tmp_path.glob(f"m-{split}/*.gz")
        out = cli("decode", "--exp-dir", exp, "--cuts", cuts, "--out-dir", tmp_path / f"d-{split}").out
        assert read_scores(tmp_path / f"d-{split}/scores.json")["cuts_trained_on"] == count
        assert ("training manifests" in out) == bool(count)


def test_fine_tuning_holds_out_the_copies_of_its_own_validation_cuts(prepare, tmp_path):
    for speaker in range(6):  # Each clip comes again in the next speaker's folder.
        for name, seed, gain in (("first", speaker, 1), ("rerun", (speaker + 1) % 6, 0.5)):
            path = write_audio(tmp_path / f"shows/s{speaker}/{name}{seed}.wav", gain * syllables(3, seed))
            path.with_suffix(".txt").write_text("DO RE")
    assert len(prepare(tmp_path / "shows").cuts) == 12

    def seeds(rules):
        splits = read_splits(SplitConfig(tmp_path / "out"), transcribed=True, rules=rules)
        return [{id[-1] for id in cuts.ids} for cuts in splits]

    assert set.intersection(*seeds(SplitRules(skips_copies=False)))
    train, valid = seeds(SplitRules())
    assert valid and train == set("012345") - valid
