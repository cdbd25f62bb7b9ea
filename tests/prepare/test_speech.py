"""Long recordings keep their speech, and lose their music, noise and silence."""

import json
import os
import shutil
import sys
import tracemalloc
from functools import cache

import numpy as np
import pytest
from kit import ROOT, notes, write_audio

from benchmarks.broadcast import at_level, music, noise
from earful.audio import voice_activity
from earful.audio.reading import Clip, read_audio
from earful.data.manifest import find_manifests, read_manifest_cuts
from earful.decoding.transcriber import Transcriber
from earful.prepare import speech
from earful.prepare.ledger import Ledger

SAMPLE = ROOT / "earful/prepare/sample_data"
RATE = 16_000
SPEECH = [(8, 26), (36, 42)]  # Seconds of `show`.


@cache
def said(seconds, voice="slt"):
    return at_level(read_audio(str(SAMPLE / f"{voice}.opus"), 0, seconds * RATE), 0)


@cache
def tune(seconds):
    return at_level(music(np.random.default_rng(0), seconds * RATE), 0)


@cache
def show():
    hiss = at_level(noise(np.random.default_rng(0), 5 * RATE), -5)
    return np.concatenate([tune(8), said(18), hiss, np.zeros(5 * RATE), said(6, "awb")])


@pytest.fixture
def radio(tmp_path):
    return write_audio(tmp_path / "radio/show.wav", show()).parent


def times(cuts):
    return sorted((round(cut.start, 3), round(cut.end, 3)) for cut in cuts.values())


def covered(spans, seconds):
    """For each tenth of a second."""
    centres = np.arange(0.05, seconds, 0.1)
    return sum((start < centres) & (centres < end) for start, end in spans)


def assert_is_the_speech(spans, truth=SPEECH, seconds=42):
    assert covered(spans, seconds)[covered([(a + 0.3, b - 0.3) for a, b in truth], seconds) > 0].all()
    assert not covered(spans, seconds)[covered([(a - 0.6, b + 0.6) for a, b in truth], seconds) == 0].any()


def test_only_speech_is_kept_and_the_ledger_has_the_rest(prepare, radio, tmp_path):
    result = prepare(radio)
    assert_is_the_speech(times(result.cuts))
    assert len(result.cuts) > 2 and all(2 <= cut.duration <= 15.1 for cut in result.cuts.values())
    left_out = Ledger.of(tmp_path / "out", "radio").left_out
    gaps = [(gap.start / RATE, (gap.start + gap.samples) / RATE) for gap in left_out]
    assert (covered(gaps + times(result.cuts), 42) == 1).all()
    assert {(gap.path, gap.reason, gap.split) for gap in left_out} == {
        (str(radio / "show.wav"), speech.NOT_SPEECH, "train")
    }
    assert f"0.3 min  {speech.NOT_SPEECH}" in result.out
    assert "% of it is kept as speech" in notes(tmp_path / "out", "repaired")["show.wav"]


@pytest.mark.parametrize("voice", ["awb", "kal16", "rms", "slt"])
def test_the_samples_voices_are_speech(voice):
    assert voice_activity.detect(Clip(str(SAMPLE / f"{voice}.opus"), 10 * RATE)).is_speech.mean() > 0.98


def test_faint_speech_straight_after_loud_music_is_found_in_any_block(tmp_path, monkeypatch):
    audio = np.concatenate([4 * tune(8), said(6, "awb") / 1000, 4 * tune(8)]) + 0.01
    clip = Clip(str(write_audio(tmp_path / "a.wav", audio, subtype="FLOAT")), len(audio))
    whole = voice_activity.detect(clip)
    assert_is_the_speech(np.array(voice_activity.runs_of(whole.is_speech)) / 50, [(8, 14)], 22)
    monkeypatch.setattr(voice_activity, "_BLOCK", 50 * 2560)
    np.testing.assert_array_equal(voice_activity.detect(clip), whole)


@pytest.mark.slow
def test_the_detector_holds_one_block_at_a_time(radio, monkeypatch):
    monkeypatch.setattr(voice_activity, "_BLOCK", 10 * 2560)
    voice_activity.detect(Clip(str(radio / "show.wav"), RATE))
    tracemalloc.start()
    voice_activity.detect(Clip(str(radio / "show.wav"), len(show())))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 4 * len(show())


def test_a_lone_word_gets_a_piece_that_training_takes(tmp_path):
    audio = np.concatenate([np.zeros(5 * RATE), said(1), np.zeros(5 * RATE)])
    ((start, end),) = speech._speech_pieces(
        Clip(str(write_audio(tmp_path / "a.wav", audio)), len(audio))
    ).result
    assert start < 5.2 * RATE and end > 6 * RATE and 2 <= (end - start) / RATE < 2.5


def test_transcribed_clips_given_segments_and_short_clips_are_never_searched(prepare, tmp_path, monkeypatch):
    monkeypatch.setattr(voice_activity, "detect", None)
    audio = np.random.default_rng(0).normal(0, 0.1, (3, 44 * 8000))
    for name, own in zip("abc", [*audio[:2], audio[2, :24_000]], strict=True):
        write_audio(tmp_path / f"{name}.wav", own, 8000)
    rows = [{"path": "a.wav", "text": "la"}, {"path": "b.wav", "start": 2, "end": 43}, {"path": "c.wav"}]
    (tmp_path / "songs.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert sum(cut.duration for cut in prepare(tmp_path / "songs.jsonl").cuts.values()) == pytest.approx(88)


def test_a_long_transcript_keeps_its_whole_recording(prepare, radio, monkeypatch):
    monkeypatch.setattr("earful.prepare.audit._LONGEST_TRANSCRIBED", 40)
    (radio / "show.txt").write_text("words")
    cuts = prepare(radio).cuts
    assert cuts.pop("show").duration == 42
    assert_is_the_speech(times(cuts))


@pytest.mark.slow
def test_a_corpus_of_music_stops_until_the_flag_answers(prepare, tmp_path):
    write_audio(tmp_path / "songs/song.wav", tune(41))
    for flags in ([], ["--keep-non-speech", 0]):
        result = prepare(tmp_path / "songs", *flags, fails=True)
        assert "--keep-non-speech 1" in result.err and not result.cuts
    write_audio(tmp_path / "songs/talk.wav", said(18))
    assert "--keep-non-speech 0" in prepare(tmp_path / "songs", fails=True).err
    assert list(prepare(tmp_path / "songs", "--keep-non-speech", 0).cuts) == ["talk"]
    assert notes(tmp_path / "out") == {"song.wav": speech.NO_SPEECH}
    assert "up to date" in prepare(tmp_path / "songs").out
    kept = prepare(tmp_path / "songs", "--keep-non-speech", 1).cuts
    assert sum(cut.duration for cut in kept.values()) == pytest.approx(59)


@pytest.mark.parametrize("version", [pytest.param(n, marks=pytest.mark.slow) for n in (1, 2)] + [3])
def test_a_corpus_from_before_the_detector_stays_as_it_is(prepare, tmp_path, version):
    source = write_audio(tmp_path / "librispeech/show.wav", show()).parent
    prepare(source, "--keep-non-speech", 1)
    (manifest,) = find_manifests(tmp_path / "out")
    before = manifest.read_bytes()
    ledger = (ROOT / f"tests/stored/v{version}/manifests/librispeech.prepared.json").read_text()
    (tmp_path / "out/librispeech.prepared.json").write_text(
        ledger.replace('"audio"', json.dumps(str(source)))
    )
    for journal in tmp_path.glob("out/.*.jsonl"):
        journal.unlink()
    prepare(source)
    assert manifest.read_bytes() == before
    if version == 2:
        changed = prepare(source, "--keep-non-speech", 0)
        assert_is_the_speech(times(changed.cuts))
        assert [path.read_bytes() for path in tmp_path.glob("out/*/*/*_train.jsonl.gz")] == [before]


@pytest.mark.slow
def test_a_renamed_corpus_is_known_though_the_detector_cuts_it_anew(prepare, radio, tmp_path):
    prepare(radio, "--keep-non-speech", 1)
    assert "again with --keep-non-speech 1" in prepare(radio.rename(tmp_path / "wireless"), fails=True).err


@pytest.mark.slow
def test_the_search_resumes_and_outlasts_a_move(prepare, radio, tmp_path, monkeypatch):
    monkeypatch.setattr(speech, "_JOB", 15 * RATE)
    real, searched = voice_activity.detect, []

    def failing_once(clip):
        searched.append(clip.start)
        if len(searched) == 2:
            raise KeyboardInterrupt
        return real(clip)

    monkeypatch.setattr(voice_activity, "detect", failing_once)
    prepare(radio, "--num-workers", 1, fails=True)
    cuts = prepare(radio).cuts
    assert_is_the_speech(times(cuts))
    assert searched.count(0) == 1
    monkeypatch.setattr(voice_activity, "detect", None)
    (tmp_path / "moved").mkdir()
    assert times(prepare(radio.rename(tmp_path / "moved/radio"), "--moved", 1).cuts) == times(cuts)


@pytest.mark.slow
def test_packs_give_the_same_cuts_and_have_what_was_left_out(cli, prepare, tmp_path):
    write_audio(tmp_path / "radio/show.sph", show(), format="NIST")  # It needs a converted copy.
    cuts = prepare(tmp_path / "radio", "--pack").cuts
    shutil.rmtree(tmp_path / "radio")
    gap = Ledger.of(tmp_path / "out", "radio").left_out[0]
    np.testing.assert_allclose(read_audio(gap.path, gap.start, RATE), tune(8)[:RATE], atol=1e-4)
    packs = tmp_path / "out/packed/radio"
    result = cli("prepare", packs, "--manifest-dir", tmp_path / "again", "--keep-non-speech", 1)
    assert "Cuts from packs or from last copies stay as they were cut" in result.err
    (before,), (after,) = (find_manifests(tmp_path / name) for name in ("out", "again"))
    assert list(read_manifest_cuts(after)) == list(read_manifest_cuts(before)) and len(cuts) > 2


@pytest.mark.slow
def test_transcribe_skips_music_and_keeps_the_times(cli, tmp_path, monkeypatch):
    heard, real = [], Transcriber.emissions

    def emissions(self, clips):
        heard.extend(clips)
        return real(self, heard)

    def transcribe(*arguments):
        heard.clear()
        result = cli("transcribe", ROOT / "tests/stored/sample-recogniser.pt", *arguments, "--format", "json")
        return [json.loads(line) for line in result.out.splitlines()], result.err

    monkeypatch.setattr(Transcriber, "emissions", emissions)
    sentence = np.pad(said(2, "awb")[:29_520], 8000)  # It is the first of the sample.
    long = np.concatenate([tune(8), sentence, tune(41)[: 30 * RATE - len(sentence)], sentence, tune(8)])
    files = {"long": long, "song": tune(41), "short": sentence}
    files = [write_audio(tmp_path / f"{name}.wav", audio) for name, audio in files.items()]
    (long, song, short), warnings = transcribe(*files)
    assert sum(clip.samples for clip in heard) < 8 * RATE and "--keep-non-speech 1" in warnings
    assert not song["words"] and long["text"].count(" PLEASE FIND FOUR") == 1
    for text in ("FIND", "FOUR", "NOW"):
        (alone,), inside = ([w["start"] for w in own["words"] if w["word"] == text] for own in (short, long))
        assert inside == pytest.approx([8 + alone, 38 + alone], abs=0.05)
    transcribe(files[1], "--keep-non-speech", 1)
    assert [clip.samples for clip in heard] == [41 * RATE]


def test_the_detector_leaves_torchs_threads_alone_and_sends_no_telemetry():
    voice_activity.detect(Clip(str(SAMPLE / "slt.opus"), RATE))
    assert "silero_vad" not in sys.modules and os.environ["ORT_DISABLE_TELEMETRY"] == "1"


def test_the_former_manifests_are_kept_when_a_recording_gains_subtitles(prepare, radio, tmp_path):
    before = prepare(radio).cuts
    (radio / "show.srt").write_text("1\n00:00:08,000 --> 00:00:10,000\nPlease find four\n")
    result = prepare(radio)
    assert "cut otherwise" in result.err and "Please find four" in result.texts.values()
    (earlier,) = tmp_path.glob("out/earlier/*/*.gz")
    assert {cut.id for cut in read_manifest_cuts(earlier)} == before.keys()
