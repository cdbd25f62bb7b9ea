"""Messy audio: each file is read right, repaired and counted, or rejected with its reason."""

import os
import shutil
import struct
import tracemalloc

import lhotse
import numpy as np
import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st
from kit import melody, metrics, notes, write_audio, write_media

from earful.data.cuts import read_cuts
from earful.data.label_folder import read_labels
from earful.data.manifest import find_manifests
from earful.prepare import audit
from earful.prepare.audit import cut_at_pauses

# name -> (rate, channels, options)
READABLE = {
    "u8.wav": (8000, 1, {"subtype": "PCM_U8"}),
    "24.WAV": (44_100, 2, {"subtype": "PCM_24"}),
    "32.Wav": (48_000, 1, {"subtype": "PCM_32"}),
    "float.wav": (22_050, 1, {"subtype": "FLOAT"}),
    "array.wav": (16_000, 16, {}),
    "odd rate.wav": (16_020, 1, {}),
    "ulaw.wav": (8000, 2, {"subtype": "ULAW"}),
    "alaw.wav": (8000, 1, {"subtype": "ALAW"}),
    "gsm.wav": (8000, 1, {"subtype": "GSM610"}),
    "adpcm.wav": (8000, 1, {"subtype": "IMA_ADPCM"}),
    "звук é.FLAC": (32_000, 1, {}),
    "mp3.mp3": (44_100, 2, {}),
    "vorbis.ogg": (11_025, 1, {}),
    "opus.opus": (48_000, 1, {"format": "OGG", "subtype": "OPUS"}),
    "sphere.sph": (8000, 2, {"format": "NIST", "subtype": "ULAW"}),
}
REJECTED = {
    "nothing.wav": "is empty",
    "header.wav": "is empty",
    "text.wav": "decoded",
    "corrupt.flac": "decoded",
    "nan.wav": "NaN",
    "glitch.wav": "full scale",
    "silent.wav": "silence",
    "offset.wav": "silence",
    "short.wav": "too short",
    "slow.wav": "rate is outside",
    "wide.wav": "64 channels",
    "dangling.wav": "no such file",
    "pipe.wav": "not a regular file",
}
REPAIRED = {"cut.wav": 2, "cut off.flac": 2, "cut mp3.mp3": 2, "under.wav": 4, "zero.wav": 4, "int16.wav": 4}


def sweep(seconds, rate=16_000):
    """Any shift in time changes it."""
    time = np.arange(seconds * rate) / rate
    return 0.2 * np.sin(2 * np.pi * (150 * time + 40 * time**2))


def patch(path, change):
    path.write_bytes(change(path.read_bytes()))


def bursts(minutes):
    """Sounds of 1 to 6 s between pauses of 0.4 s, and a minute of silence."""
    rng, parts = np.random.default_rng(0), []
    while sum(map(len, parts)) < minutes * 960_000:
        parts += [melody(rng.integers(1, 7), len(parts)), np.zeros(960_000 if len(parts) == 10 else 6400)]
    return np.concatenate(parts)


@pytest.fixture(scope="module")
def mess(tmp_path_factory):
    root = tmp_path_factory.mktemp("mess") / "my audio"
    for name, (rate, channels, options) in READABLE.items():
        gains = np.linspace(0.5, 1.5, channels) if channels > 1 else [1]
        write_audio(root / name, np.outer(sweep(3, rate), gains), rate, **options)
    write_media(root / "phone.m4a", [[(0, sweep(3, 44_100))]], rate=44_100)

    (root / "nothing.wav").touch()
    (root / "text.wav").write_text("not audio")
    (root / "dangling.wav").symlink_to("gone")
    os.mkfifo(root / "pipe.wav")
    patch(write_audio(root / "corrupt.flac", melody(20)), lambda b: b[:9000] + bytes(9000) + b[18_000:])
    write_audio(root / "nan.wav", melody(1) * np.nan, subtype="FLOAT")
    write_audio(root / "glitch.wav", np.insert(melody(3), 99, 3000), subtype="FLOAT")
    for name, audio in {
        "header": [],
        "silent": [0.0] * 9000,
        "offset": [0.1] * 9000,
        "short": melody(0.05),
    }.items():
        write_audio(root / f"{name}.wav", np.array(audio))
    write_audio(root / "slow.wav", melody(1), 100)
    write_audio(root / "wide.wav", np.outer(melody(0.2), np.ones(65)))

    for name in ("cut.wav", "cut off.flac", "cut mp3.mp3"):
        noisy = sweep(4) + 0.001 * np.random.default_rng(0).standard_normal(64_000)
        patch(write_audio(root / name, noisy), lambda b: b[: len(b) // 2])
        (root / name).with_suffix(".txt").write_text("no longer fits")
    for name, size in (("under.wav", 32_000), ("zero.wav", 0)):
        patch(
            write_audio(root / name, sweep(4)), lambda b, size=size: b[:40] + struct.pack("<I", size) + b[44:]
        )
    write_audio(root / "int16.wav", sweep(4) * 32_768, subtype="FLOAT")

    write_audio(root / "meeting.flac", bursts(3))
    write_audio(root / "a/take.wav", melody(2, 1))
    write_audio(root / "b/take.wav", melody(2, 2))
    shutil.copy(root / "a/take.wav", root / os.fsdecode(b"caf\xe9\tx.wav"))
    for name in ("._take.wav", ".DS_Store"):
        (root / "a" / name).write_text("a Finder file")
    (root / "a/loop").symlink_to(root)
    (root / "a/up").symlink_to(root.parent)
    return root


def test_a_folder_with_every_fault_is_prepared_labelled_and_trained_on(prepare, cli, train, mess, tmp_path):
    before = {path: path.stat().st_mtime_ns for path in mess.glob("*.*") if path.exists()}
    result, out = prepare(mess, "--keep-repeats", 1, "--keep-non-speech", 1), tmp_path / "out"
    assert before == {path: path.stat().st_mtime_ns for path in before}
    assert {name: REJECTED[name] in reason for name, reason in notes(out).items()} == dict.fromkeys(
        REJECTED, True
    )
    assert notes(out, "repaired").keys() == {*REPAIRED, "meeting.flac"}
    assert "2  it is all silence" in result.out and "1  its samples are on an integer scale" in result.out
    assert {"a/take.wav", "b/take.wav", "caf__x"} < result.cuts.keys() and not any(result.texts.values())

    cuts = read_cuts(find_manifests(out))
    for name, seconds in (dict.fromkeys([*READABLE, "phone.m4a"], 3) | REPAIRED).items():
        id = name.rpartition(".")[0]
        audio, theirs = cuts.audio(cuts.ids.index(id)), result.cuts[id].load_audio().mean(0)
        assert (
            len(audio) == len(theirs) == pytest.approx(16_000 * seconds, abs=5000 if "cut" in id else 700)
        ), id
        for signal in (audio, theirs):
            assert np.abs(signal[800:24_000] - sweep(3)[800:24_000]).mean() < 0.015, id
    lhotse.validate(next(iter(result.splits.values())))

    cli("label", "--manifest-dir", out, "--label-dir", out, "--num-clusters", 12)
    labels = read_labels(out)
    assert np.mean(labels["24"] == labels["32"]) > 0.8
    assert "Skipping" not in train(manifest_dir=out, label_dir=out, num_epochs=1).err
    assert np.isfinite(metrics(tmp_path / "exp", "valid")[-1]["loss"])


def test_m4a_gets_a_copy_that_lhotse_reads(prepare, cli, save, mess, tmp_path):
    for name in ("phone.m4a", "u8.wav"):
        shutil.copy(mess / name, tmp_path)
    answer = "--split", f"{tmp_path.name}=none"  # It begins with test_.
    assert prepare(tmp_path, *answer).cuts.keys() == {"phone", "u8"}
    assert "up to date" in prepare(tmp_path, *answer).out
    assert prepare(*tmp_path.glob("out/*_cuts_*")).cuts["phone"].load_audio().any()
    cli("extract", tmp_path / "phone.m4a", "--checkpoint", save(), "--out-dir", tmp_path)
    assert len(np.load(tmp_path / "phone.npy")) == pytest.approx(150, abs=2)


@pytest.mark.parametrize("name", ["long.wav", "long.mp3"])
def test_a_long_recording_is_cut_in_its_pauses_in_bounded_memory(cli, tmp_path, name):
    audio = bursts(10 if name == "long.wav" else 2)
    write_audio(tmp_path / "audio" / name, audio)
    cli("prepare", tmp_path / "audio", "--manifest-dir", tmp_path / "warm", "--keep-non-speech", 1)
    tracemalloc.start()
    cli("prepare", tmp_path / "audio", "--manifest-dir", tmp_path, "--num-workers", 1, "--keep-non-speech", 1)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 5e6  # Ten minutes are 38 MB.
    cuts, covered = read_cuts(find_manifests(tmp_path)), np.zeros(len(audio), int)
    for clip in map(cuts.clip, range(len(cuts))):
        covered[clip.start : clip.start + clip.samples] += 1
        assert 2 <= clip.samples / 16_000 <= 15.6 and not (clip.start and audio[clip.start])
    assert (covered[audio != 0] == 1).all() and (covered == 0).sum() > 55 * 16_000
    assert soundfile.info(cuts.paths[0]).format != "MP3"


@settings(derandomize=True, database=None, deadline=None)
@given(
    st.lists(st.tuples(st.integers(1, 1500), st.sampled_from([0, 1e-5, 1e-2])), max_size=12),
    st.integers(0, 12),
)
def test_pieces_lose_nothing_but_silence(runs, place):
    runs.insert(place, (1, 1e-2))
    variance = np.concatenate([np.full(length, level) for length, level in [*runs, (2000, runs[0][1])]])
    covered = np.zeros(len(variance), int)
    for start, end in cut_at_pauses(variance):
        covered[start:end] += 1
        assert 110 <= end - start <= 750
    assert covered.max() == 1 and covered[variance > 0].all()


@pytest.mark.parametrize(
    ("name", "change", "seconds", "keeps_text"),
    [
        ("joined.mp3", lambda content: content * 2, 20, True),
        ("tagged.mp3", lambda content: (content + b"TAG" + bytes(125) + b"ID3\3" + bytes(6)) * 2, 20, True),
        ("unstated.mp3", lambda content: content.replace(b"Xing", bytes(4)), 10, True),
        ("joined.ogg", lambda content: content * 2, 20, True),
        ("cut.ogg", lambda content: content[:-9], None, False),
    ],
)
def test_compressed_audio_is_read_to_its_true_end(prepare, tmp_path, name, change, seconds, keeps_text):
    noise = np.random.default_rng(0).standard_normal(160_000)
    audio = 0.1 * noise if name.endswith("ogg") else np.concatenate([0.2 * noise[:32_000], np.zeros(128_000)])
    patch(write_audio(tmp_path / "audio" / name, audio), change)
    (tmp_path / "audio" / name).with_suffix(".txt").write_text("words")
    (cut,) = prepare(tmp_path / "audio").cuts.values()
    assert cut.load_audio().size / 16_000 == pytest.approx(seconds or 9, abs=0.5 if seconds else 1)
    assert bool(cut.supervisions[0].text) == keeps_text
    assert name in notes(tmp_path / "out", "repaired")


@pytest.mark.parametrize("suffix", ["mp3", "ogg"])
def test_joined_parts_of_different_rates_are_rejected(prepare, tmp_path, suffix):
    parts = [
        write_audio(tmp_path / f"audio/{rate}.{suffix}", melody(2, 0, rate), rate)
        for rate in (16_000, 32_000)
    ]
    patch(parts[0], lambda content: content + parts[1].read_bytes())
    assert prepare(tmp_path / "audio").cuts.keys() == {"32000"}
    assert "different rates" in notes(tmp_path / "out")[parts[0].name]


@pytest.mark.parametrize("seed", range(4))
def test_a_picture_after_an_mp3_is_not_taken_for_audio(prepare, tmp_path, seed):
    picture = np.random.default_rng(seed).integers(256, size=100_000, dtype=np.uint8).tobytes()
    patch(write_audio(tmp_path / "audio/a.mp3", melody(3)), lambda content: content + picture)
    assert prepare(tmp_path / "audio").cuts["a"].duration == 3 and not notes(tmp_path / "out", "repaired")


def test_the_audit_resumes_and_notices_changed_files(prepare, tmp_path, monkeypatch):
    files = [write_audio(tmp_path / f"audio/{number}.wav", melody(1, number)) for number in range(6)]
    real, audited = audit.audit_file, []

    def failing_once(utterances, copy):
        audited.append(utterances[0].id)
        if audited.count("4") == 1 and audited[-1] == "4":
            raise KeyboardInterrupt
        return real(utterances, copy)

    monkeypatch.setattr(audit, "audit_file", failing_once)
    assert not prepare(tmp_path / "audio", "--num-workers", 1, fails=True).cuts
    assert "4 of 6" in prepare(tmp_path / "audio").out
    stamp = files[0].stat()
    write_audio(files[0], np.zeros(16_000))
    os.utime(files[0], ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    assert len(prepare(tmp_path / "audio").cuts) == 5 and [audited.count(id) for id in "01"] == [2, 1]


def test_too_little_usable_audio_fails(prepare, tmp_path):
    for number in range(9):
        write_audio(tmp_path / f"audio/{number}.wav", np.zeros(9000))
    assert "rejected.tsv" in prepare(tmp_path / "audio", fails=True).err
    write_audio(tmp_path / "audio/good.wav", melody(1))
    result = prepare(tmp_path / "audio", fails=True)
    assert "--min-usable" in result.err and not result.cuts and len(notes(tmp_path / "out")) == 9
    assert len(prepare(tmp_path / "audio", "--min-usable", 0.1).cuts) == 1
