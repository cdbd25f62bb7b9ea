"""Each kind of corpus is recognised without a flag."""

import json
import shutil

import lhotse
import numpy as np
import pytest
from kit import melody, notes, write_audio

from earful.data.cuts import read_cuts
from earful.data.manifest import find_manifests
from earful.data.splits import SplitConfig, read_splits

TEXTS = {"a": "Café, one", "b": "two"}


@pytest.fixture
def root(tmp_path):
    for number, name in enumerate("ab"):
        write_audio(tmp_path / f"talks/clips/{name}.wav", melody(3, number))
    return tmp_path / "talks"


def write(folder, **files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (folder / name.replace("_", ".")).write_text(text)
    return folder


def test_transcripts_beside_the_audio(prepare, root):
    (root / "clips/a.txt").write_bytes("Cafe\u0301,\r\none ".encode("utf-16"))
    (root / "clips/lost.TXT").write_text("no audio")
    result = prepare(root)
    assert result.texts == TEXTS | {"b": None} and "1 without a transcript" in result.out
    assert notes(root.parent / "out") == {"lost.TXT": "it is a transcript without audio"}


@pytest.mark.parametrize(
    "files",
    [
        {"metadata_csv": 'file_name,transcription\nclips/a.wav,"Café, one"\ngone.wav,x\n'},
        {"metadata_jsonl": '{"file_name": "clips/a.wav", "text": "Café, one"}\n{"file_name": "gone.wav"}'},
    ],
)
def test_a_metadata_list_in_each_split(prepare, tmp_path, files):
    for seconds, split in enumerate(["train", "validation"], 1):
        for seed, name in enumerate("ab", 2 * seconds):
            write_audio(write(tmp_path / "set" / split, **files) / f"clips/{name}.wav", melody(seconds, seed))
    result = prepare(tmp_path / "set")
    assert result.splits.keys() == {"set_cuts_train.jsonl.gz", "set_cuts_dev.jsonl.gz"}
    assert result.texts["train/clips/a.wav"] == TEXTS["a"] and result.texts["validation/clips/b.wav"] is None
    assert "no such file" in notes(tmp_path / "out")["gone.wav"]


def test_common_voice(prepare, root):
    header = "client_id\tpath\tsentence_id\tsentence\tup_votes\n"
    write(
        root,
        train_tsv=header + 'x\ta.wav\t1\t"Open quote\t2\n',
        dev_tsv=header + 'y\tb.wav\t1\t"Hi," I said\t2',
    )
    result = prepare(write(root, invalidated_tsv=header + "z\ta.wav\t1\twrong\t0"))
    assert result.texts == {"a": '"Open quote', "b": '"Hi," I said'} and result.speakers == {
        "a": "x",
        "b": "y",
    }
    assert result.splits.keys() == {"talks_cuts_train.jsonl.gz", "talks_cuts_dev.jsonl.gz"}


def test_nemo_segments_from_another_working_directory(prepare, root, monkeypatch):
    rows = [{"audio_filepath": "clips/a.wav", "duration": 1, "text": "x"}] * 2
    write(root, list_json="\n".join(map(json.dumps, [rows[0], rows[1] | {"offset": 1.5}])))
    monkeypatch.chdir(root.parent)
    cuts = prepare("talks/list.json").cuts
    monkeypatch.chdir("/")
    np.testing.assert_allclose(cuts["a-00001500"].load_audio()[0], melody(3)[24_000:40_000], atol=1e-4)
    assert cuts["a-00000000"].duration == 1


@pytest.mark.parametrize("count", ["", "\t48000", ";48000", '\t"48,000.0"'])
def test_fairseq(prepare, root, count):
    write(root, valid_tsv=f"{root}/clips\na.wav{count}\nb.wav{count}\n", valid_wrd="Café, one\ntwo\n")
    result = prepare(root / "valid.tsv")
    assert result.texts == TEXTS and list(result.splits) == ["talks_cuts_dev.jsonl.gz"]
    assert "has 1 lines" in prepare(write(root, valid_wrd="one\n") / "valid.tsv", fails=True).err


def test_kaldi(prepare, root):
    segments = [
        "u1 r1 0.5 1.5",
        "u2 r1 2 3.004",
        "u3 r1 3.2 4",
        "u4 r1 1 9",
        "u5 r9 0 1",
        "u6 r1 2 1",
        "u7 r1 1 -1",
    ]
    folder = write(
        root / "data/train",
        wav_scp="r1 clips/a.wav\nr2 clips/b.wav\n",
        segments="\n".join(segments),
        text="u1 Café, one\nu2\ttwo\nu8 orphan\n",
        utt2spk="u1 ann\nu2 bo\n",
    )
    result = prepare(folder)
    assert {id: cut.duration for id, cut in result.cuts.items()} == {"u1": 1, "u2": 1, "u7": 2}
    assert "b.wav" in result.err
    assert (result.cuts["u1"].start, result.texts["u2"], result.speakers["u1"]) == (0.5, "two", "ann")
    for reason in (
        "clamped",
        "starts past",
        "ends far past",
        "ends before",
        "not in wav.scp",
        "without audio",
    ):
        assert reason in result.out
    assert prepare(folder, "--split", "unlisted=train").cuts["r2"].duration == 3
    for files, message in (
        ({"text": "u1 a\nu1 b"}, "text, line 2"),
        ({"text": "", "segments": "u1 r1 0"}, "segments, line 1"),
    ):
        assert message in prepare(write(folder, **files), fails=True).err


def test_commands_run_only_with_the_flag(prepare, root):
    folder = write(root / "data", wav_scp="a touch ran; cat clips/a.wav |\nb cat clips/gone.wav |\n")
    assert "--allow-commands 1" in prepare(folder, fails=True).err and not (root / "ran").exists()
    np.testing.assert_allclose(
        prepare(folder, "--allow-commands", 1).cuts["a"].load_audio()[0], melody(3), atol=1e-4
    )
    assert (root / "ran").exists() and "its command failed" in (root.parent / "out/rejected.tsv").read_text()


def test_lhotse(prepare, root):
    stereo = write_audio(root / "long.wav", np.stack([melody(50, 1), melody(50, 2)], 1))
    cut = lhotse.Recording.from_file(stereo).to_cut().to_mono()[1]
    cut.supervisions = [
        lhotse.SupervisionSegment(id, "long", 10 * n, 2, 1, text, speaker="ann")
        for n, (id, text) in enumerate(TEXTS.items())
    ]
    piped = lhotse.Recording.from_file(root / "clips/a.wav").to_cut().with_id("piped")
    piped.recording.sources = [lhotse.AudioSource("command", [0], f"cat {root}/clips/a.wav")]
    lhotse.CutSet([cut, piped]).to_file(root / "talk_cuts_test.jsonl.gz")
    assert "--allow-commands" in prepare(root / "talk_cuts_test.jsonl.gz", fails=True).err
    result = prepare(root / "talk_cuts_test.jsonl.gz", "--allow-commands", 1)
    assert result.texts == TEXTS | {"piped": None} and list(result.splits) == ["talk_cuts_test.jsonl.gz"]
    np.testing.assert_allclose(result.cuts["b"].load_audio()[0], melody(50, 2)[160_000:192_000], atol=1e-4)


@pytest.mark.parametrize(("together", "name"), [(True, "talks"), (True, "more"), (False, "more")])
def test_joined_sources_have_distinct_ids(prepare, root, tmp_path, together, name):
    other = shutil.copytree(root, tmp_path / "elsewhere" / name)
    for sources in [[root, other]] if together else [[root], [other], [root]]:
        prepare(*sources, "--keep-repeats", 1)
    assert len(read_cuts(find_manifests(tmp_path / "out"))) == 4


def test_a_list_joined_to_its_folder_keeps_its_transcripts(prepare, root, tmp_path):
    prepare(root, write(root, z_csv="path,text\na.wav,one") / "z.csv")
    assert list(read_cuts(find_manifests(tmp_path / "out")).texts) == ["one", ""]


def test_transcripts_in_a_folder_of_their_own(prepare, tmp_path):
    for speaker in ("Val Kilmer", "Training Room"):
        write_audio(tmp_path / f"set/wav/{speaker}/{speaker[0]}.wav", melody(1))
        write(tmp_path / f"set/txt/{speaker}", **{f"{speaker[0]}_txt": speaker})
    result = prepare(tmp_path / "set")
    assert result.texts == result.speakers == {"V": "Val Kilmer", "T": "Training Room"}


def test_splits_prepared_one_by_one_add_up(prepare, root):
    write(root, train_csv="path\na.wav", test_csv="path\nb.wav")
    prepare(root / "train.csv")
    assert len(prepare(root / "test.csv").splits) == len(prepare(root / "train.csv").splits) == 2


@pytest.mark.parametrize("speakers", [4, 5, 40])
def test_the_held_out_set_shares_no_speaker_with_training(prepare, tmp_path, speakers):
    for number in range(80):
        write_audio(tmp_path / f"audio/speaker{number % speakers}/{number}.wav", melody(0.2, number))
    prepare(tmp_path / "audio")
    train, valid = read_splits(SplitConfig(tmp_path / "out", min_keep_size=1600))
    assert (len(train) + len(valid), len(valid)) == (80, max(4, 80 // speakers))
    assert set(train.speakers).isdisjoint(valid.speakers)


def test_no_cell_of_the_tables_is_a_formula(prepare, root):
    write(root, list_csv='path,text\na.wav,x\n"=cmd|x\ty.wav",=1\n')
    prepare(root / "list.csv")
    assert notes(root.parent / "out").keys() == {"=cmd|x\ty.wav"}
    assert (root.parent / "out/rejected.tsv").read_text().splitlines()[1].startswith('"/')
