"""Long recordings with inexact texts, cut into clips."""

import csv
import random
import shlex
import shutil
import tracemalloc

import lhotse
import numpy as np
import pytest
import torch
from kit import ROOT, syllables, write_audio

from earful.audio.reading import read_audio
from earful.data.manifest import read_manifest_cuts
from earful.data.splits import SplitConfig, read_splits
from earful.decoding.segmentation import segment
from earful.text.vocabulary import Vocabulary

LETTERS, HAN = "abcdefghijklmnop", "明早天地人山水火木金土日月年大小"


def sentences(count, seed, letters=LETTERS, space=" "):
    rng = random.Random(seed)
    return [space.join("".join(rng.sample(letters, 4)) for _ in range(10)) for _ in range(count)]


def spoken(sentences, vocabulary, rate=50):
    """Sure emissions, with a token every 80 ms and a pause of 0.8 s before each sentence, and times."""
    path, times = [], []
    for sentence in sentences:
        path += [0] * (4 * rate // 5)
        start = len(path) / rate
        path += [token for own in vocabulary.encode(sentence) for token in [own] + [0] * (2 * rate // 25 - 1)]
        times.append((start, len(path) / rate))
    return (12.0 * torch.eye(len(vocabulary.tokens))[path]).log_softmax(-1), times


@pytest.mark.parametrize(
    ("rate", "letters", "space"), [(50, LETTERS, " "), (25, LETTERS, " "), (50, HAN, "")]
)
def test_what_was_not_written_or_not_spoken_is_left_out(rate, letters, space):
    said, unsaid = sentences(12, 0, letters, space), sentences(3, 1, letters, space)
    vocabulary = Vocabulary.of_characters(said)
    scores, times = spoken(said, vocabulary, rate)
    parts = segment(scores, space.join(said[2:7] + unsaid + said[7:]), vocabulary, rate)
    clips = [part for part in parts if part.is_kept]
    assert space.join(clip.text for clip in clips) == space.join(said[2:])
    for clip in clips:
        within = [
            text for text, (a, b) in zip(said, times, strict=True) if clip.start <= a and b - 0.2 <= clip.end
        ]
        assert clip.text == space.join(within) and 2 <= clip.end - clip.start <= 15
    assert [part.text for part in parts if not part.is_kept] == ["", space.join(unsaid)]


def test_numerals_and_slips_of_the_model_stay_and_wrong_words_go():
    words = " ".join(sentences(6, 0)).split()
    vocabulary = Vocabulary.of_characters(words)
    scores, _ = spoken(sentences(6, 0), vocabulary)
    changes = {4: "1,984.5,", 14: f"{words[14][:3].upper()}!", 30: f"17 {words[30]}", 45: "ponmlkji"}
    written = [changes.get(place, word) for place, word in enumerate(words)]
    clips = [part.text for part in segment(scores, " ".join(written), vocabulary, 50) if part.is_kept]
    kept = " ".join(clips).split()
    assert kept[:30] == written[:30] and len(kept) >= 55
    assert "17" not in kept and "ponmlkji" not in kept


@pytest.mark.parametrize("text", ["", "…", " ".join(sentences(4, 1))])
def test_the_text_of_another_recording_gives_no_clip(text):
    vocabulary = Vocabulary.of_characters([LETTERS, "a b"])
    scores, _ = spoken(sentences(4, 0), vocabulary)
    for heard in (scores, scores[:40]):
        assert not any(part.is_kept for part in segment(heard, text, vocabulary, 50))


@pytest.mark.slow
def test_memory_grows_linearly():
    def peak(count):
        said = sentences(count, 0)
        vocabulary = Vocabulary.of_characters(said)
        scores, _ = spoken(said, vocabulary)
        tracemalloc.start()
        segment(scores, " ".join(said[::2]), vocabulary, 50)
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    peak(2)
    assert peak(200) < 12 * peak(20)


@pytest.mark.slow
def test_from_a_long_transcript_to_fine_tuning(cli, prepare, tmp_path, monkeypatch):
    monkeypatch.setattr("earful.prepare.audit._LONGEST_TRANSCRIBED", 45)
    sample, model = ROOT / "earful/prepare/sample_data", ROOT / "tests/stored/sample-recogniser.pt"
    with (sample / "utterances.tsv").open() as file:
        rows = [row for row in csv.DictReader(file, delimiter="\t") if row["id"].startswith("awb")][:26]
    audio = read_audio(str(sample / "awb.opus"), 0, int(rows[-1]["end"]))
    write_audio(tmp_path / "book/train/chapter.flac", audio)
    (tmp_path / "book/train/chapter.txt").write_text("\n".join(row["text"] for row in rows[3:]))
    held = range(int(rows[20]["start"]), int(rows[20]["end"]))
    write_audio(tmp_path / "book/test/a.wav", audio[held] / 2)
    advice = prepare(tmp_path / "book").out.partition("earful align MODEL")[2].splitlines()[0]
    out = cli("align", model, *shlex.split(advice), "--out-dir", tmp_path / "clips").out

    (manifest,) = tmp_path.glob("clips/*.jsonl.gz")
    first = manifest.read_bytes()
    monkeypatch.setattr("earful.tasks.segment.segment", None)  # A second run has the first one's results.
    cli("align", model, *shlex.split(advice), "--out-dir", tmp_path / "clips")
    assert manifest.read_bytes() == first
    clips = list(read_manifest_cuts(manifest))
    starts, ends = np.array([(int(row["start"]), int(row["end"])) for row in rows]).T
    for clip in clips:
        shared = np.minimum(ends, clip.start + clip.samples) - np.maximum(starts, clip.start)
        most, some = np.flatnonzero(shared > 0.9 * (ends - starts)), np.flatnonzero(shared > 4000)
        assert " ".join(rows[n]["text"] for n in most) in clip.text
        assert clip.text in " ".join(rows[n]["text"] for n in some) and {0, 1, 2, 20}.isdisjoint(some)
    assert (
        sum(clip.samples for clip in clips) > 25 * 16_000
    )  # The preamble and the test clip cost 20 s of 59.
    assert lhotse.load_manifest(manifest)[0].load_audio().shape == (1, clips[0].samples)
    assert "held out" in (tmp_path / "clips/left-out.tsv").read_text()
    train = [tmp_path / word for word in shlex.split(out.splitlines()[-1])[3::2]]
    splits = read_splits(SplitConfig(tmp_path / "out", tuple(train)), transcribed=True)
    assert len(train) == 2 and sorted([*splits[0].ids, *splits[1].ids]) == sorted(clip.id for clip in clips)
    assert (
        "nothing to segment"
        in cli(
            "align", model, "--cuts", train[0], "--segment", 1, "--out-dir", tmp_path / "no", fails=True
        ).err
    )


def test_a_long_transcript_is_kept_apart_from_training_and_outlasts_its_source(
    prepare, tmp_path, monkeypatch
):
    monkeypatch.setattr("earful.prepare.audit._LONGEST_TRANSCRIBED", 40)
    write_audio(tmp_path / "book/chapter.wav", syllables(41)[::2], 8000)
    (tmp_path / "book/chapter.txt").write_text("Do re mi")
    first = prepare(tmp_path / "book", "--pack", "--keep-non-speech", 1)
    assert [cut.id for cut in first.splits["book_cuts_long-train.jsonl.gz"]] == ["chapter"]
    assert first.cuts["chapter"].duration == 41
    assert {id: text for id, text in first.texts.items() if text} == {"chapter": "Do re mi"}
    assert "chapter" not in [id for cuts in read_splits(SplitConfig(tmp_path / "out")) for id in cuts.ids]
    shutil.rmtree(tmp_path / "book")
    for source in ("book", "out/packed/book"):
        again = prepare(tmp_path / source)
        assert again.texts == first.texts and again.splits.keys() == first.splits.keys()
    shutil.copytree(tmp_path / "out/packed/book", tmp_path / "book")
    shutil.rmtree(tmp_path / "out")
    again = prepare(tmp_path / "book")
    assert again.texts == first.texts and again.splits.keys() == first.splits.keys()
