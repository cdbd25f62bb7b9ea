"""Copies of dev and test audio never reach training, however the corpus is laid out."""

import csv
import os
import random
import tarfile

import numpy as np
import pytest
import soxr
from kit import contents, notes, syllables, telephone, write_audio, write_media

from earful.batch import Needs, TargetDrawer, Targets
from earful.data.loader import CroppingLoader
from earful.data.plan import CropConfig
from earful.data.splits import SplitConfig, read_splits

SECONDS = 2.5  # Of every clip, so that a length tells nothing.
SPELLINGS = {
    "train": ["train", "TRAIN", "training", "train-clean-100", "train_set", "Train Data"],
    "dev": ["dev", "valid", "Validation", "dev-other", "val", "devset"],
    "test": ["test", "TEST", "test_clean", "eval2000", "evaluation", "heldout", "testset", "benchmark"],
}
CONTAINERS = {
    ".wav": lambda path, audio: write_audio(path, audio),
    ".flac": lambda path, audio: write_audio(path, soxr.resample(audio, 16_000, 22_050) / 3, 22_050),
    ".mp3": lambda path, audio: write_audio(path, soxr.resample(audio, 16_000, 44_100), 44_100),
    ".ogg": lambda path, audio: write_audio(path, np.stack([audio, audio], 1)),
    ".m4a": lambda path, audio: write_media(path, [[(0, audio)]]),
}
OTHER = syllables(6, 10_000)  # No seed of a clip.
ALTERATIONS = {
    "whole": lambda audio: audio,
    "telephone": lambda audio: soxr.resample(telephone(audio), 8000, 16_000),
    "trimmed": lambda audio: audio[7001:-9000],
    "padded": lambda audio: np.pad(audio, (20_011, 30_000)),
    "both channels": lambda audio: (audio + OTHER[: len(audio)]) / 2,
    "inside": lambda audio: np.insert(OTHER, 50_001, audio),
}


def write_clip(stem, seed, suffix=".wav", alteration="whole"):
    stem.parent.mkdir(parents=True, exist_ok=True)
    CONTAINERS[suffix](stem.with_suffix(suffix), ALTERATIONS[alteration](syllables(SECONDS, seed)))
    return stem.with_suffix(suffix)


def write_list(path, rows):
    with path.open("w", newline="") as file:
        csv.writer(file, delimiter="\t" if path.suffix == ".tsv" else ",").writerows(rows)
    return path


def random_layout(root, clips, rng):
    """Write `clips`, which are seeds by the name of their split. Returns each command's sources."""
    top = root.joinpath("corpus", *rng.sample(["v2", "en", "wav", "data"], rng.randrange(3)))
    kind = rng.choice(["folders", "arguments", "commands", "lists", "column", "tars"])
    files, names = {}, iter(rng.sample(range(1000), 99))
    held = {seed for split in clips if split not in SPELLINGS["train"] for seed in clips[split]}
    for split, seeds in clips.items():
        copies = held if split in SPELLINGS["train"] else ()
        folder = {"lists": top / "clips", "column": top / "clips", "tars": root / "loose"}.get(
            kind, top / split
        )
        speakers = [""] if kind in ("lists", "column") else rng.choice([[""], ["anna", "ben"]])
        files[split] = [
            write_clip(
                folder / rng.choice(speakers) / f"c{next(names)}",
                seed,
                rng.choice(list(CONTAINERS)),
                rng.choice(list(ALTERATIONS)) if seed in copies else "whole",
            )
            for seed in seeds
        ]
    if kind == "column":
        rows = [[f"clips/{file.name}", "a word", split] for split in files for file in files[split]]
        write_list(top / "metadata.csv", [["file_name", "text", "split"], *rng.sample(rows, len(rows))])
    for split, own in files.items():
        if kind == "lists":
            write_list(top / f"{split}.tsv", [["path", "sentence"], *([file.name, "a word"] for file in own)])
        if kind == "tars":
            top.mkdir(parents=True, exist_ok=True)
            with tarfile.open(top / f"{split}-000.tar", "w") as tar:
                for file in own:
                    tar.add(file, file.name)
    folders = [top / split for split in rng.sample(list(clips), len(clips))]
    return {"arguments": [folders], "commands": [[each] for each in folders]}.get(kind, [[root / "corpus"]])


def heard_in(cuts, seeds):
    """The seeds of the clips that an epoch's batches hold, judged by their waveforms alone."""
    drawer = TargetDrawer(Needs(), lambda examples, rng: Targets({}, examples.rows))
    loader, found = CroppingLoader(cuts, drawer, CropConfig()), []
    spectra = {seed: np.fft.rfft(syllables(SECONDS, seed), 2**17) for seed in seeds}
    for share in loader.updates(loader.plan(0, 1)):
        for row in np.concatenate([batch.waveforms.numpy() for batch in share.batches]):
            own = np.fft.rfft(row, 2**17).conj()
            match = {seed: np.fft.irfft(s * own).max() / np.linalg.norm(s) for seed, s in spectra.items()}
            found.append(max(match, key=match.get))
    return found


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(int(os.environ.get("EARFUL_TEST_SEEDS", 12))))
def test_no_held_out_audio_reaches_a_batch_and_all_other_audio_does(tmp_path, prepare, seed):
    rng = random.Random(seed)
    seeds = rng.sample(range(10_000), 11)
    own, held_out = seeds[:7], {"test": seeds[7:9], "dev": seeds[9:]}
    if rng.random() < 0.3:
        del held_out["dev"]
    held = [seed for split in held_out.values() for seed in split]
    train = own + rng.choices(held, k=rng.randint(2, 4))
    clips = {rng.choice(SPELLINGS[split]): its for split, its in {"train": train, **held_out}.items()}
    commands = random_layout(tmp_path, clips, rng)
    if "benchmark" in clips and len(commands) > 1:  # Alone, nothing marks that name as a split.
        commands = [[source for sources in commands for source in sources]]

    answers = []
    if "benchmark" in clips:
        assert "--split" in prepare(*commands[0], fails=True).err
        answers = ["--split", "benchmark*=test"]
    stale = None  # The training source, once it is prepared.
    for sources in commands:
        has_copies = stale and not set(train).isdisjoint(clips[sources[0].name])
        result = prepare(*sources, *answers, fails=bool(has_copies))
        if has_copies:
            assert f"prepare {stale} again" in result.err
            prepare(stale)
        if len(commands) > 1 and clips[sources[0].name] is train:
            stale = sources[0]

    trained, validated = (heard_in(cuts, seeds) for cuts in read_splits(SplitConfig(tmp_path / "out")))
    assert set(trained).isdisjoint(held)
    assert sorted(trained + validated) == sorted(own + held_out.get("dev", []))


def test_a_copy_is_left_out_and_named(tmp_path, prepare):
    for name, seed in {"train/a": 0, "train/b": 1, "test/c": 2}.items():
        write_clip(tmp_path / "corpus" / name, seed)
    write_clip(tmp_path / "corpus/train/copy", 2, ".mp3")
    assert sorted(prepare(tmp_path / "corpus").cuts) == ["a", "b", "c"]
    assert "held out" in notes(tmp_path / "out")["copy.mp3"]
    assert "copy repeats c" in notes(tmp_path / "out")["copy.mp3"]
    written = contents(tmp_path / "out")
    assert "up to date" in prepare(tmp_path / "corpus").out
    assert contents(tmp_path / "out") == written


def test_corpora_that_copy_each_others_test_sets(tmp_path, prepare):
    clips = {"x/train/a": 0, "x/train/b": 1, "x/test/c": 2, "y/train/d": 3, "y/train/e": 2, "y/test/f": 1}
    for name, seed in clips.items():
        write_clip(tmp_path / name, seed)
    assert sorted(prepare(tmp_path / "x", tmp_path / "y").cuts) == ["a", "c", "d", "f"]
    for path in (tmp_path / "out").glob("y*"):
        path.unlink()
    assert sorted(prepare(tmp_path / "x").cuts) == ["a", "b", "c"]


def test_manifests_that_had_held_out_audio_are_reported_and_kept_for_their_runs(tmp_path, prepare):
    for name, seed in {"train/a": 0, "train/b": 1}.items():
        write_clip(tmp_path / "corpus" / name, seed)
    prepare(tmp_path / "corpus")
    former = (tmp_path / "out/corpus_cuts_train.jsonl.gz").read_bytes()
    write_clip(tmp_path / "corpus/test/c", 1, ".flac")
    result = prepare(tmp_path / "corpus")
    assert sorted(result.cuts) == ["a", "c"]
    assert ": b." in result.err and "earlier" in result.err
    assert [path.read_bytes() for path in tmp_path.glob("out/*/*/*_train.jsonl.gz")] == [former]


def test_only_the_pieces_of_a_long_recording_that_have_a_test_clip_go(tmp_path, prepare):
    talk = syllables(45)
    write_audio(tmp_path / "corpus/train/talk.flac", talk)
    pieces = list(prepare(tmp_path / "corpus", "--keep-non-speech", 1).cuts.values())
    join = round(pieces[2].start * 16_000)
    write_audio(tmp_path / "corpus/test/clip.wav", talk[join - 3000 : join + 30_000])
    kept = {piece.id for piece in pieces} - {pieces[1].id, pieces[2].id}
    assert set(prepare(tmp_path / "corpus").cuts) == kept | {"clip"}


def test_a_prepared_corpus_is_not_compared_again(tmp_path, prepare, monkeypatch):
    for name, seed in {"x/train/a": 0, "x/train/b": 1, "x/dev/c": 2, "y/test/d": 3}.items():
        write_clip(tmp_path / name, seed)
    prepare(tmp_path / "x")
    prepare(tmp_path / "y")
    with monkeypatch.context() as patched:
        patched.delattr("earful.data.leaks.HeldOut")
        assert read_splits(SplitConfig(tmp_path / "out"))
    (tmp_path / "out/.compared.jsonl").unlink()
    monkeypatch.delattr("earful.audio.landmarks.fingerprint_of")  # The stored ones serve.
    assert read_splits(SplitConfig(tmp_path / "out"))
