"""Training audio that is repeated is kept exactly once, and all other audio is kept."""

import json
import shutil

import numpy as np
import pytest
from kit import contents, notes, write_audio

from earful.audio import landmarks
from earful.audio.reading import Clip
from earful.data.manifest import Cut
from earful.prepare import repeat_search
from earful.prepare.ledger import Ledger


def babble(seconds, seed):
    """Syllables of 0.2 s, each of four tones of its own."""
    rng = np.random.default_rng(seed)
    time = np.arange(3200, dtype=np.float32) / 16_000
    pitches = rng.uniform(350, 3300, (round(seconds * 5), 4, 1)).astype(np.float32)
    audio = (np.sin(2 * np.pi * pitches * time).mean(1) * np.hanning(3200)).ravel()
    return 0.3 * audio + 3e-4 * rng.standard_normal(len(audio))


def write(folder, **files):
    """A keyword is a file's name, with an underscore before its suffix."""
    for name, audio in files.items():
        write_audio(folder / name.replace("_", "."), audio)
    return folder


def times_kept(cuts, name, start, seconds):
    """For each 0.1 s of a recording from `start` on, how many cuts have it."""
    times = start + np.arange(0.05, seconds, 0.1)
    own = [cut for cut in cuts.values() if cut.recording_id == name]
    return sum(((cut.start <= times) & (times < cut.end) for cut in own), np.zeros(len(times), int))


def spans(cuts):
    return {id: (cut.start, cut.duration) for id, cut in cuts.items()}


def manifests(tmp_path):
    return {path.name: path.read_bytes() for path in tmp_path.glob("out/*.jsonl.gz")}


@pytest.mark.slow
def test_a_programme_that_is_cut_at_other_places_is_kept_once(tmp_path, prepare):
    shared = babble(25, 0)
    talk = np.concatenate([babble(9, 1), shared, babble(8, 2)])
    rerun = np.concatenate([babble(3, 3)[:-100], shared / 2, babble(15, 4)])
    corpus = write(tmp_path / "corpus", talk_flac=talk, rerun_mp3=rerun)
    cuts = prepare(corpus, "--keep-non-speech", 1).cuts
    assert times_kept(cuts, "talk", 0, 42).all()
    assert times_kept(cuts, "rerun", 0, 3).all() and times_kept(cuts, "rerun", 28, 14.9).all()
    assert times_kept(cuts, "rerun", 3, 25).mean() < 0.15
    assert min(cut.duration for cut in cuts.values()) >= 2
    assert "talk.flac" in notes(tmp_path / "out")["rerun.mp3"]
    left_out = sum(each.samples for each in Ledger.of(tmp_path / "out", "corpus").left_out) / 16_000
    assert left_out + sum(cut.duration for cut in cuts.values()) == pytest.approx(85, abs=0.1)

    # Further copies change no cut, and packs give the same cuts anywhere.
    write(corpus, a_flac=np.pad(rerun, 8000))
    shutil.copy(corpus / "rerun.mp3", corpus / "b.mp3")
    assert spans(prepare(corpus, "--pack").cuts) == spans(cuts)
    packs = shutil.copytree(tmp_path / "out/packed/corpus", tmp_path / "elsewhere/corpus")
    shutil.rmtree(tmp_path / "out")
    assert spans(prepare(packs).cuts) == spans(cuts)


def test_a_stretch_that_comes_twice_in_a_recording_is_kept_once(tmp_path, prepare):
    said = babble(6, 0)
    write(tmp_path / "corpus", talk_wav=np.concatenate([said, said[:-77], babble(3, 1)]))
    rows = "".join(
        f"s{start},talk.wav,{start},{end}\n" for start, end in [(0, 2), (2, 6), (6.5, 11), (11, 14)]
    )
    (tmp_path / "corpus/list.csv").write_text(f"id,path,start,end\n{rows}")
    assert sorted(prepare(tmp_path / "corpus/list.csv").cuts) == ["s0", "s11", "s2"]


def test_audio_between_the_segments_of_a_recording_is_no_copy(tmp_path, prepare):
    said = babble(6, 0)
    write(tmp_path / "corpus", talk_wav=said, copy_wav=said[100:])
    (tmp_path / "corpus/list.csv").write_text("id,path,start,end\na,talk.wav,0,4\nb,copy.wav,0,5.9\n")
    assert sorted(prepare(tmp_path / "corpus/list.csv").cuts) == ["a", "b"]


def test_a_transcript_wins_and_none_is_lost(tmp_path, prepare):
    said = babble(3, 0)
    corpus = write(tmp_path / "corpus", a_wav=said, b_mp3=said[999:], c_ogg=said, d_ogg=said)
    for name in "cd":
        (corpus / f"{name}.txt").write_text(f"words of {name}")
    assert prepare(corpus, "--min-usable", 1).texts == {"c": "words of c", "d": "words of d"}


def test_the_copy_that_was_kept_stays_until_its_file_goes(tmp_path, prepare):
    said = babble(3, 0)
    corpus = write(tmp_path / "corpus", m_mp3=said, n_mp3=said[999:], z_wav=babble(2, 1))
    assert sorted(prepare(corpus).cuts) == ["m", "z"]
    written = manifests(tmp_path)
    write(corpus, a_wav=said)
    shutil.copy(corpus / "z.wav", corpus / "b.wav")
    prepare(corpus)
    assert manifests(tmp_path) == written
    (corpus / "m.mp3").unlink()
    (corpus / "z.wav").unlink()
    assert sorted(prepare(corpus).cuts) == ["a", "b"]


def test_repeats_that_were_prepared_stay_until_they_are_asked_to_go(tmp_path, prepare):
    corpus = write(tmp_path / "corpus", a_wav=babble(3, 0), b_wav=babble(3, 0), c_wav=babble(3, 0)[999:])
    assert len(prepare(corpus, "--keep-repeats", 1).cuts) == 3
    write(corpus, d_wav=babble(3, 0))
    assert len(prepare(corpus).cuts) == 4

    path = tmp_path / "out/corpus.prepared.json"
    path.write_text(json.dumps({k: v for k, v in json.loads(path.read_text()).items() if "repeats" not in k}))
    written = manifests(tmp_path)
    prepare(corpus)
    assert manifests(tmp_path) == written
    assert sorted(prepare(corpus, "--keep-repeats", 0).cuts) == ["a"]


HUM = sum(np.sin(2 * np.pi * 50 * k * np.arange(80_000) / 16_000) for k in range(7, 40)) / 300


@pytest.mark.parametrize(
    "clip",
    [
        lambda seed: np.concatenate([babble(4, 9), babble(1, seed)]),
        lambda seed: np.concatenate([babble(4, 9), babble(1, seed) / 20]),
        lambda seed: babble(4, 9) + babble(4, seed) * 0.7,
        lambda seed: np.pad(babble(0.6, seed), (70_400, 0)) + HUM,
        lambda seed: babble(4, 9) / (1 if seed else 30),
    ],
    ids=["jingle", "jingle and a distant speaker", "music under speech", "hum", "crosstalk"],
)
def test_clips_that_only_share_a_sound_are_kept_whole(tmp_path, prepare, clip):
    assert sorted(prepare(write(tmp_path / "corpus", a_wav=clip(0), b_wav=clip(1))).cuts) == ["a", "b"]


def test_a_killed_search_does_not_compare_again(tmp_path, prepare, monkeypatch):
    corpus = write(tmp_path / "corpus", a_wav=babble(3, 0), b_wav=babble(3, 0)[999:])
    with monkeypatch.context() as patched:
        patched.delattr("earful.prepare.repeats._rests")
        with pytest.raises(NameError):
            prepare(corpus)
    monkeypatch.delattr("earful.prepare.repeat_search.same_sound")
    assert sorted(prepare(corpus).cuts) == ["a"]
    written = contents(tmp_path / "out")
    assert "up to date" in prepare(corpus).out
    assert contents(tmp_path / "out") == written


def test_an_advertisement_is_matched_with_its_first_uses_however_often_it_comes(tmp_path):
    fingerprint = landmarks.fingerprint_of(Clip(str(write_audio(tmp_path / "a.wav", babble(3, 0))), 48_000))
    index = landmarks.LandmarkIndex([fingerprint] * 1000, landmarks.quads(8))
    assert not list(index.candidates(fingerprint, before=0))
    assert [found.number for found in index.candidates(fingerprint, before=999)] == list(range(12))


def test_keys_do_not_run_out_silently(tmp_path, monkeypatch):
    clips = [write_audio(tmp_path / f"{seed}.wav", babble(3, seed)) for seed in range(2)]
    fingerprints = [landmarks.fingerprint_of(Clip(str(clip), 48_000)) for clip in clips]
    cuts = [Cut(clip.stem, "", "", str(clip), 0, 0, 48_000, "", 0, "") for clip in clips]
    warnings = []
    monkeypatch.setattr(repeat_search.logger, "warning", warnings.append)
    repeat_search.RepeatSearch(cuts, fingerprints).matches(0)
    assert not warnings
    monkeypatch.setattr(landmarks, "_HITS_PER_LANDMARK", 0)
    repeat_search.RepeatSearch(cuts, fingerprints).matches(0)
    assert "by chance" in warnings[0]
