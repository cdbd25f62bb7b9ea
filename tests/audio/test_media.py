"""Containers of other tools: the default track, on a player's timeline, in channels that do not cancel."""

import os

import numpy as np
import pytest
from kit import melody, notes, write_audio, write_media

from earful import UserError
from earful.audio.inspection import clips_of

RATE = 16_000


def heard(path):
    with clips_of([str(path)]) as (clip,):
        return clip.read()


def loud_spans(audio):
    """Their starts and ends in seconds, in turn."""
    loud = audio[: len(audio) // 320 * 320].reshape(-1, 320).std(1) > 0.05
    return np.flatnonzero(np.diff(loud, prepend=False, append=False)) / 50


@pytest.mark.parametrize(
    ("suffix", "codec"),
    [("mp4", "aac"), ("mkv", "flac"), ("mov", "pcm_s16le"), ("ts", "aac"), ("flv", "aac")],
)
def test_a_late_start_and_a_gap_are_silence(tmp_path, suffix, codec):
    parts = [(3, melody(1)), (6, melody(1, 1))] if suffix != "mov" else [(3, melody(1))]
    path = write_media(tmp_path / f"film.{suffix}", [parts], codec, picture=True)
    assert loud_spans(heard(path)) == pytest.approx([3, 4, 6, 7][: 2 * len(parts)], abs=0.15)


def test_a_stream_whose_clock_starts_late_gets_no_silence(tmp_path):
    path = write_media(tmp_path / "radio.ts", [[(5000, melody(1))]])
    assert len(heard(path)) == pytest.approx(RATE, abs=2048)


def test_timestamps_that_skip_days_are_refused(tmp_path):
    with pytest.raises(UserError, match="skip more than 6 hours"):
        heard(write_media(tmp_path / "a.mkv", [[(0, melody(1)), (500_000, melody(1))]]))


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
@pytest.mark.parametrize("default", [0, 1])
def test_the_default_track_is_read(tmp_path, suffix, default):
    path = write_media(tmp_path / f"film.{suffix}", [[(0, melody(1))], [(0, melody(2))]], default=default)
    assert len(heard(path)) == pytest.approx((1 + default) * RATE, abs=2048)


def test_a_folder_gives_whatever_ffmpeg_opens(prepare, tmp_path):
    codecs = {"avi": "pcm_s16le", "wmv": "wmav2", "wv": "wavpack", "aac": "aac", "3gp": "aac", "MPG": "mp2"}
    for number, (suffix, codec) in enumerate(codecs.items()):
        write_media(tmp_path / f"audio/{suffix}.{suffix}", [[(0, melody(2, number))]], codec)
    durations = {id: cut.duration for id, cut in prepare(tmp_path / "audio").cuts.items()}
    assert durations == pytest.approx(dict.fromkeys(codecs, 2), abs=0.2)


@pytest.mark.parametrize(
    "playlist",
    [
        "ffconcat version 1.0\nfile a.wav\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\na.wav\n#EXT-X-ENDLIST",
    ],
)
def test_a_playlist_is_not_followed(tmp_path, monkeypatch, playlist):
    monkeypatch.chdir(tmp_path)
    write_audio(tmp_path / "a.wav", melody(1))
    (tmp_path / "list.mp4").write_text(playlist)
    with pytest.raises(UserError, match="cannot be decoded"):
        heard(tmp_path / "list.mp4")


@pytest.mark.parametrize("suffix", ["sw", "ul", "raw"])
def test_no_rate_is_guessed_for_headerless_samples(tmp_path, suffix):
    (path := tmp_path / f"a.{suffix}").write_bytes((melody(1) * 2**15).astype("<i2").tobytes())
    with pytest.raises(UserError, match="cannot be decoded"):
        heard(os.fspath(path))


def test_channels_that_cancel_give_way_to_one_of_them(prepare, tmp_path):
    voice, other = melody(2), melody(2, 1)
    pairs = {"exact": (voice, -voice), "unequal": (-0.7 * voice, voice), "call": (voice + 0.3, other - 0.3)}
    for name, channels in pairs.items():
        write_audio(tmp_path / f"audio/{name}.wav", np.stack(channels, 1))
    cuts = prepare(tmp_path / "audio").cuts
    assert cuts["exact"].load_audio()[0] == pytest.approx(voice, abs=1e-4)
    assert cuts["unequal"].load_audio()[0] == pytest.approx(voice, abs=1e-4)
    assert cuts["call"].num_channels == 2
    assert notes(tmp_path / "out", "repaired").keys() == {"exact.wav", "unequal.wav"}


def test_a_held_out_recording_of_any_length_keeps_its_transcript(prepare, tmp_path, monkeypatch):
    monkeypatch.setattr("earful.prepare.audit._LONGEST_TRANSCRIBED", 2)
    for seed, split in enumerate(("train", "test")):
        talk = write_audio(tmp_path / f"audio/{split}/{split}-talk.wav", melody(3, seed))
        talk.with_suffix(".txt").write_text("a")
    assert prepare(tmp_path / "audio").texts == {"train-talk": None, "test-talk": "a"}
