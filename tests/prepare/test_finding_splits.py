"""Which split audio joins. A clip's name says where it belongs: a train, d dev, t test, x nowhere."""

import shlex
from pathlib import Path

import pytest

from earful import UserError
from earful.data.split_rule import AMBIGUOUS, kind_of, split_named
from earful.prepare.config import PrepareConfig
from earful.prepare.readers.sources import read_sources

SPLITS = {"a": "train", "d": "dev", "t": "test"}


@pytest.fixture
def read(tmp_path, monkeypatch):
    """Lay out empty clips and text files in the working directory, and read the sources. No audio is read."""
    (home := tmp_path / "dev/test_foo0").mkdir(parents=True)
    monkeypatch.chdir(home)

    def run(command, clips="", files=None):
        for name, text in (dict.fromkeys(shlex.split(clips), "") | (files or {})).items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_text(text)
        sources, *answers = command.split(" --split ")
        corpora = read_sources(shlex.split(sources), PrepareConfig(split=tuple(answers)))
        return [row for parts in corpora.values() for part in parts.values() for row in part.utterances]

    return run


def placed(rows):
    return sorted((Path(row.path).stem, kind_of(row.split)) for row in rows)


def by_their_names(clips):
    stems = (Path(clip).stem for clip in shlex.split(clips))
    return sorted((stem, SPLITS[stem[0]]) for stem in stems if stem[0] in SPLITS)


def table(*rows, header="path,text"):
    return "\n".join(
        [header, *(row if "," in row or "," not in header else f"{row},so it is" for row in rows)]
    )


@pytest.mark.parametrize(
    ("split", "names"),
    [
        ("train", "train TRAIN Training train-clean-100 train_960 trainset train_nodev tr05_simu si_tr_s"),
        ("dev", "dev dev-other valid Validation val val2017 devset dev93 dt05_real development_set si_dt_05"),
        (
            "test",
            "test TEST test_clean tests testset TestSet test-data eval2000 evaluation eval92 tst-COMMON",
        ),
        ("test", "heldout held_out Held-Out holdout test1 split=test et05_real"),
        (AMBIGUOUS, "train_dev traindev trainval train+test hearing_test myTestData testA train_cv10"),
        ("", "Devi devon contest latest attest protest testimony testament valley Valerie evaluator trainer"),
        ("", "constraint device medieval interval Dev_Patel DeVal strain S0001"),
    ],
)
def test_spellings(split, names):
    found = {name: kind_of(split_named(name)) for name in names.split()}
    assert found == dict.fromkeys(found, split)


VOICE = "client_id,path,sentence"
LAYOUTS = {
    "AISHELL": ("c", "c/wav/train/S1/a.wav c/wav/dev/S2/d.wav c/wav/test/S3/t.wav"),
    "TIMIT": ("c", "c/TIMIT/TRAIN/DR1/FCJF0/a.WAV c/TIMIT/TEST/DR1/MDAB0/t.WAV"),
    "VoxCeleb": ("c --split dev=train", "c/dev/wav/id1/v/a.wav c/test/wav/id2/v/t.wav"),
    "TED-LIUM": ("c", "c/train/sph/a.sph c/dev/sph/d.sph c/test/sph/t.sph"),
    "CHiME": (
        "c",
        "c/isolated/tr05_bus_real/a.wav c/isolated/dt05_bus_real/d.wav c/isolated/et05_bus_real/t.wav",
    ),
    "WSJ": (
        "c",
        "c/11-1.1/si_tr_s/01/a.wav c/11-6.1/si_dt_05/02/d.wav c/11-14.1/si_et_05/03/t.wav",
    ),
    "in each language": ("c", "c/cs/train/a1.wav c/cs/test/t1.wav c/cy/train/a2.wav c/cy/dev/d.wav"),
    "in each speaker": ("c", "c/ann/train/a1.wav c/ann/test/t1.wav c/bo/train/a2.wav c/bo/test/t2.wav"),
    "test in train": ("c", "c/train/train/a.wav c/train/test/t.wav"),
    "spellings": (
        "c",
        "c/train/a.wav c/evaluation/t1.wav c/heldout/t2.wav c/testset/t3.wav 'c/Test Data/t4.wav'",
    ),
    "prefixes": ("c", "c/vox_train_wav/a.wav c/vox_test_wav/t.wav"),
    "only a test set": ("c", "c/a1.wav c/test/t.wav c/more/a2.wav"),
    "unlabelled": ("c", "c/train/a1.wav c/test/t.wav c/unlabelled_data/a2.wav"),
    "speakers": (
        "c",
        "c/Devi/a1.wav c/contest/a2.wav 'c/Val Kilmer/a3.wav' c/Dev_Patel/a4.wav c/latest/a5.wav",
    ),
    "speakers in splits": ("c", "c/train/Devi/a1.wav c/train/Dev_Patel/a2.wav c/test/trainer/t.wav"),
    "a corpus of tests": ("test_data", "test_data/train/a.wav test_data/test/t.wav"),
    "below test and dev": ("c", "c/a.wav"),
    "arguments": (
        "train test_clean dev-other eval2000",
        "train/a.wav test_clean/t1.wav dev-other/d.wav eval2000/t2.wav",
    ),
    "arguments with prefixes": ("swbd_train swbd_test", "swbd_train/a.wav swbd_test/t.wav"),
    "arguments below splits": ("c/train/wav c/test/wav", "c/train/wav/a.wav c/test/wav/t.wav"),
    "arguments far below splits": ("c/train/x/y/z c/test/x/y/z", "c/train/x/y/z/a.wav c/test/x/y/z/t.wav"),
    "one argument": ("c/Test", "c/Test/t.wav"),
    "answers": (
        "c --split extra=train --split rt0?=test --split old=skip",
        "c/train/a1.wav c/extra/a2.wav c/rt03/t1.wav c/rt04/t2.wav c/old/x.wav",
    ),
    "a speaker called Dev": ("c --split Dev=none", "c/Dev/a1.wav c/Ann/a2.wav"),
    "an answer for a path": ("c --split cy/dev=train", "c/cs/dev/d.wav c/cy/dev/a.wav"),
    "Common Voice": (
        "c",
        "c/en/clips/a.mp3 c/en/clips/d.mp3 c/en/clips/t.mp3 c/en/clips/x1.mp3 c/en/clips/x2.mp3",
        {
            "c/en/train.tsv": table("1,a.mp3,A", header=VOICE),
            "c/en/dev.tsv": table("2,d.mp3,D", header=VOICE),
            "c/en/test.tsv": table("3,t.mp3,T", header=VOICE),
            "c/en/other.tsv": table("4,x1.mp3,X", header=VOICE),
            "c/en/validated.tsv": table("1,a.mp3,A", "2,d.mp3,D", "3,t.mp3,T", "3,x2.mp3,X", header=VOICE),
            "c/en/clip_durations.tsv": "clip\tduration[ms]\na.mp3\t100\n",
            "c/en/reported.tsv": "sentence\tsentence_id\tlocale\treason\nA b\t1\ten\tgrammar\n",
            "c/en/validated_sentences.tsv": "sentence_id\tsentence\tsource\n1\tA b\twiki\n",
        },
    ),
    "validated": (
        "c",
        "c/clips/a.mp3 c/clips/t.mp3",
        {"c/validated.tsv": table("a.mp3", "t.mp3"), "c/test.tsv": table("t.mp3")},
    ),
    "audiofolder": (
        "c",
        "c/data/train/a.wav c/data/test/t.wav",
        {"c/data/train/metadata.csv": table("a.wav"), "c/data/test/metadata.csv": table("t.wav")},
    ),
    "one list of split folders": (
        "c/all.csv",
        "c/train/a.wav c/test/t.wav",
        {"c/all.csv": table("train/a.wav", "test/t.wav")},
    ),
    "a list far from its audio": (
        "m/all.csv",
        "c/train/a.wav c/test/t.wav",
        {"m/all.csv": table("../c/train/a.wav", "../c/test/t.wav")},
    ),
    "lists in a folder": (
        "c",
        "c/wav/a.wav c/wav/t.wav",
        {"c/lists/train.csv": table("wav/a.wav"), "c/lists/test.csv": table("wav/t.wav")},
    ),
    "column": (
        "c",
        "c/a.wav c/d.wav c/t.wav c/x.wav",
        {
            "c/list.csv": table(
                "a.wav,Train", "d.wav,validation", "t.wav, TEST", "x.wav,unassigned", header="path,Split"
            )
        },
    ),
    "column of another name": (
        "c/l.csv",
        "c/a.wav c/t.wav",
        {"c/l.csv": table("a.wav,train", "t.wav,test", header="path,usage")},
    ),
    "column against the name": (
        "c/train.csv",
        "c/a.wav c/t.wav",
        {"c/train.csv": table("a.wav,train", "t.wav,test", header="path,split")},
    ),
    "the word test": (
        "c/l.csv",
        "c/a1.wav c/a2.wav c/a3.wav",
        {
            "c/l.csv": table(
                "a1.wav,test,Dev,test",
                "a2.wav,train,Ann,stop",
                "a3.wav,go,Bo,go",
                header="path,text,speaker,label",
            )
        },
    ),
    "Speech Commands": (
        "c",
        "c/yes/a1.wav c/yes/t.wav c/no/d.wav c/no/a2.wav",
        {"c/testing_list.txt": "yes/t.wav\n", "c/validation_list.txt": "no/d.wav\n"},
    ),
    "lists of ids": ("c", "c/wav/a.wav c/wav/t.wav", {"c/train.txt": "a\n", "c/test.txt": "t\n"}),
    "lists of other suffixes": (
        "c",
        "c/wav/a.wav c/wav/t.wav c/wav/d.wav",
        {"c/train.lst": "wav/a.wav\n", "c/test.list": "wav/t.wav\n", "c/dev.scp": "d wav/d.wav"},
    ),
    "lists of speakers": ("c --split s2=test", "c/s1/a.wav c/s2/t.wav", {"c/test_speakers.txt": "s2\n"}),
    "MLS": (
        "c",
        "c/train/audio/1/2/a_1.flac c/train/audio/1/2/a_2.flac c/test/audio/3/4/t_1.flac",
        {
            "c/train/transcripts.txt": "a_1\tone two\na_2\tthree\n",
            "c/test/transcripts.txt": "t_1\tfour\n",
            "c/train/segments.txt": "a_1\thttp://example.org/1.mp3\t1.0\t2.0\n",
            "c/train/limited_supervision/9hr/handles.txt": "a_1\n",
            "c/metainfo.txt": "SPEAKER | GENDER | PARTITION\n1 | F | train\n3 | M | test\n",
        },
    ),
    "FLEURS": (
        "c",
        "c/cy_gb/audio/train/a.wav c/cy_gb/audio/test/t.wav",
        {
            "c/cy_gb/train.tsv": "1\ta.wav\tOne, two.\tone two\to n e | t w o |\t16000\tMALE\n",
            "c/cy_gb/test.tsv": "2\tt.wav\tSix, ten.\tsix ten\ts i x | t e n |\t16000\tFEMALE\n",
        },
    ),
    "VoxPopuli": (
        "c",
        "c/en/2019/a.ogg c/en/2019/t.ogg",
        {
            f"c/en/asr_{split}.tsv": f"id\traw_text\tnormalized_text\tsplit\n{id}\tOh.\toh\t{split}\n"
            for id, split in [("a", "train"), ("t", "test")]
        },
    ),
    "Kaldi": (
        "c/data",
        "c/a.wav c/t.wav c/d.wav",
        {
            "c/data/train_960/wav.scp": "a a.wav",
            "c/data/train_960/split2/1/wav.scp": "a a.wav",
            "c/data/eval2000/wav.scp": "t t.wav",
            "c/data/dev_hires/wav.scp": "d d.wav",
            "c/data/lang/words.txt": "a 1\nt 2\n",
        },
    ),
    "one wav.scp for all": (
        "data",
        "a.wav t.wav x.wav",
        {
            f"data/{split}/{name}": text
            for split, id in [("train", "a"), ("test", "t")]
            for name, text in [("wav.scp", "a a.wav\nt t.wav\nx x.wav"), ("segments", f"{id}1 {id} 0 1")]
        },
    ),
    "one wav.scp without segments": (
        "data",
        "a.wav t.wav",
        {
            f"data/{split}/{name}": text
            for split, id in [("train", "a"), ("test", "t")]
            for name, text in [
                ("wav.scp", "a a.wav\nt t.wav"),
                ("text", f"{id} so"),
                ("utt2spk", f"{id} ann"),
            ]
        },
    ),
    "Sphinx": (
        "c",
        "c/wav/an4_clstk/f/a.sph c/wav/an4test_clstk/m/t.sph",
        {"c/etc/an4_train.fileids": "an4_clstk/f/a", "c/etc/an4_test.fileids": "an4test_clstk/m/t"},
    ),
    "THCHS-30": ("c --split data=skip", "c/data/x.wav c/train/a.wav c/dev/d.wav c/test/t.wav"),
    "LibriSpeech": (
        "c",
        "c/train-clean-5/1/2/a.flac c/dev-clean/3/4/d.flac",
        {
            "c/train-clean-5/1/2/1-2.trans.txt": "a SO",
            "c/dev-clean/3/4/3-4.trans.txt": "d SO",
            "c/SPEAKERS.TXT": ";ID |SEX| SUBSET\n1 | F | train-clean-5\n9 | M | test-clean",
            "c/README.TXT": "a train and a test set",
        },
    ),
    "TIMIT with its notes": (
        "c",
        "c/TRAIN/DR1/FA0/a.WAV c/TEST/DR1/MB0/t.WAV",
        {
            "c/DOC/TESTSET.DOC": "The core test set has MB0",
            "c/DOC/SPKRINFO.TXT": "A0 F 1 TRN\nB0 M 1 TST",
            "c/TEST/DR1/MB0/t.WRD": "0 9 so",
        },
    ),
    "GigaSpeech's chunks": (
        "c",
        "c/audio/xs_files/xs_chunks_0/a.wav c/audio/test_files/test_chunks_0/t.wav",
    ),
    "MuST-C": ("c", "c/en-de/data/train/wav/a.wav c/en-de/data/tst-HE/wav/t.wav c/en-de/data/dev/wav/d.wav"),
    "lists as arguments": (
        "all_train.csv all_eval.csv",
        "a.wav t.wav",
        {"all_train.csv": table("a.wav"), "all_eval.csv": table("t.wav")},
    ),
    "a list in a split's folder": (
        "c/test/metadata.csv",
        "c/test/t.wav",
        {"c/test/metadata.csv": table("t.wav")},
    ),
    "Kaldi by its wav.scp": ("c/test/wav.scp", "c/t.wav", {"c/test/wav.scp": "t t.wav"}),
    "a list of paths": ("c", "c/w/a.wav c/w/t.wav", {"c/test_files.csv": "w/t.wav"}),
    "a column of file names": (
        "c",
        "c/w/a.wav c/w/t.wav",
        {"c/meta/all.csv": "filename;set\na.wav;Training\nt.wav;Eval"},
    ),
    "two corpora": ("north south", "north/a1.wav south/train/a2.wav south/test/t.wav"),
    "fairseq": ("c", "c/w/a.wav c/w/d.wav", {"c/train.tsv": "w\na.wav\t9", "c/valid.tsv": "w\nd.wav\t9"}),
}

DOUBTS = {
    "train_dev": ("c", "c/train/a.wav c/train_dev/d.wav"),
    "test": ("c/test/wav", "c/test/wav/t.wav"),
    "rt03": ("c", "c/wav/train/a.wav c/wav/rt03/t.wav"),
    "hearing_test": ("c", "c/hearing_test/t.wav c/chat/a.wav"),
    "Dev": ("c", "c/Dev/d.wav c/Ann/a.wav"),
    "tt": ("c --split tr=train --split cv=dev", "c/tr/a.wav c/cv/d.wav c/tt/t.wav"),
    "callhome": ("c/train c/callhome", "c/train/a.wav c/callhome/t.wav"),
    "blind": (
        "train.csv blind.csv",
        "a.wav t.wav",
        {"train.csv": table("a.wav"), "blind.csv": table("t.wav")},
    ),
    "unseen": ("c", "c/a.wav c/t.wav", {"c/train.csv": table("a.wav"), "c/unseen.csv": table("t.wav")}),
    "fold2": ("l.csv", "a.wav t.wav", {"l.csv": table("a.wav,train", "t.wav,fold2", header="path,split")}),
    "blank": (
        "l.csv",
        "a.wav d.wav t.wav",
        {"l.csv": table("a.wav,train", "d.wav,dev", "t.wav,", header="path,split")},
    ),
    "unlisted": ("c", "c/one/a.wav c/two/t.wav", {"c/train.csv": table("one/a.wav")}),
}

UNREADABLE = {
    "iden_split.txt": "1 s1/a.wav\n3 s2/t.wav\n",
    "veri_test.txt": "1 s2/t.wav s2/t.wav\n",
    "test_speakers.txt": "s2\n",
    "speakers.csv": "name,split\ns1,train\ns2,test\n",
    "splits.json": '{"train": ["a"], "test": ["t"]}',
    "GigaSpeech.json": '{"audios": [{"path": "s2/t.wav", "segments": [{"subsets": ["{TEST}"]}]}]}',
    "splits.yaml": "train:\n- s1/a.wav\ntest:\n- s2/t.wav\n",
    "test.csv": "id\nt\n",
    "test.ctm": "t 1 0.0 1.0 so\n",
    "damaged.csv": "path,split\ns1/a.wav\0,train\ns2/t.wav,test\n",
    "ragged.csv": "path,split\ns1/a.wav,train,x\ns2/t.wav,test\n",
    "test.tsv": "",
    "t.json": '{"split": "test"}',
    "test.xlsx": "PK",
    "test.pkl": "",
    "spk.test": "s2",
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_each_clip_joins_its_split(read, name):
    assert placed(read(*LAYOUTS[name])) == by_their_names(LAYOUTS[name][1])


@pytest.mark.parametrize("name", DOUBTS)
def test_doubt_is_a_question_that_the_flag_answers(read, name):
    command, clips, *files = DOUBTS[name]
    with pytest.raises(UserError, match=f"--split {name}="):
        read(command, clips, *files)
    answer = "test" if "t.wav" in clips else "dev"
    assert placed(read(f"{command} --split {name}={answer}")) == by_their_names(clips)


@pytest.mark.parametrize("name", UNREADABLE)
def test_splits_in_a_file_of_an_unknown_kind_stop_the_run(read, name):
    with pytest.raises(UserError, match=f"{name}.*--split .*=skip"):
        read("c", "c/s1/a.wav c/s2/t.wav", {f"c/{name}": UNREADABLE[name]})
    assert read(f"c --split {name}=skip")


@pytest.mark.parametrize("answer", ["gone=test", "train=train", "train", "train=maybe"])
def test_an_answer_without_effect_is_refused(read, answer):
    with pytest.raises(UserError, match="--split"):
        read(f"c --split {answer}", "c/train/a.wav")


def test_a_split_of_links_to_folders_is_found(read):
    read("c", "c/all/ann/a.wav c/all/bo/t.wav")
    Path("c/legacy/test").mkdir(parents=True)
    for link, target in {"legacy/test/bo": "../../all/bo", "legacy/test/up": "../..", "new": "all"}.items():
        Path("c", link).symlink_to(target)
    assert placed(read("c")) == [("a", "train"), ("t", "test")]


def test_splits_may_share_a_folder_of_audio_through_links(read):
    read("c/w", "c/w/a.wav c/w/t.wav", {"c/train/l.csv": table("w/a.wav"), "c/test/l.csv": table("w/t.wav")})
    for split in ("train", "test"):
        Path(f"c/{split}/w").symlink_to("../w")
    assert placed(read("c")) == [("a", "train"), ("t", "test")]


@pytest.mark.parametrize(
    ("clips", "expected"),
    [
        ("wav/train/S1/a.wav wav/test/S2/t.wav", {"a": ("S1", None), "t": ("S2", None)}),
        ("TRAIN/DR1/FA0/a.wav TEST/DR2/MB0/t.wav", {"a": ("FA0", None), "t": ("MB0", None)}),
        ("czech/ann/a1.wav Welsh/bo/a2.wav", {"a1": ("ann", "czech"), "a2": ("bo", "Welsh")}),
        ("train/cs/a1.wav train/zh-TW/a2.wav", {"a1": (None, "cs"), "a2": (None, "zh-TW")}),
        ("DE/a1.wav IT/a2.wav JS/a3.wav", {"a1": ("DE", None), "a2": ("IT", None), "a3": ("JS", None)}),
        ("Devi/x/a1.wav French/y/a2.wav", {"a1": ("Devi", None), "a2": ("French", None)}),
    ],
)
def test_folders_give_speakers_and_languages(read, clips, expected):
    rows = read("c", " ".join(f"c/{clip}" for clip in clips.split()))
    assert {row.id: (row.speaker, row.language) for row in rows} == expected


@pytest.mark.parametrize(
    ("command", "clips", "files", "answer"),
    [
        ("c", "c/tr/a.wav c/te/t.wav", {}, "tr=train --split te=test"),
        ("c", "c/libri_tr/a.wav c/libri_te/t.wav", {}, "libri_tr=train --split libri_te=test"),
        ("c", "c/calls/a.wav c/callstest/t.wav", {}, "callstest=test"),
        ("test-clean/0", "test-clean/0/t.wav", {}, "test-clean=test"),
        ("l.csv", "a.wav t.wav", {"l.csv": "path,test\na.wav,FALSE\nt.wav,TRUE"}, "test=test"),
        ("l.csv", "a.wav t.wav", {"l.csv": "path,holdout\na.wav,\nt.wav,x"}, "holdout=test"),
        ("l.csv", "a.wav t.wav", {"l.csv": "path,is_test\na.wav,0\nt.wav,1"}, "is_test=test"),
        ("l.csv", "a.wav t.wav", {"l.csv": "path,train\na.wav,yes\nt.wav,no"}, "not_train=test"),
        ("l.csv", "a.wav t.wav", {"l.csv": "path,subset\na.wav,tr\nt.wav,te"}, "te=test --split tr=train"),
        ("c", "c/x/1/t.wav c/y/1/t.wav", {"c/test.csv": table("/old/t.wav")}, "unlisted=test"),
    ],
)
def test_a_hint_of_held_out_audio_is_a_question(read, command, clips, files, answer):
    with pytest.raises(UserError, match=f"--split {answer.partition('=')[0][:-1]}"):
        read(command, clips, files)
    rows = read(f"{command} --split {answer}")
    assert placed(row for row in rows if Path(row.path).exists()) == by_their_names(clips)


@pytest.mark.parametrize(
    ("command", "clips", "files"),
    [
        ("c", "c/a_train_0.wav c/a1.wav c/t_test_0.wav", {}),
        ("c", "c/训练集/a.wav c/测试集/t.wav", {}),
        ("l.csv", "a.wav t.wav", {"l.csv": "path,purpose\na.wav,\nt.wav,test"}),
        ("l.csv", "a.wav a2.wav", {"l.csv": "path,keyword\na.wav,go\na2.wav,test"}),
        (
            "l.json",
            "a.wav t.wav",
            {"l.json": '{"path": "a.wav"}\n{"path": "t.wav", "meta": {"split": "test"}}'},
        ),
    ],
)
def test_file_names_and_other_columns_give_splits(read, command, clips, files):
    assert placed(read(command, clips, files)) == by_their_names(clips)


@pytest.mark.parametrize("source", ["en/clips", "en/validated.tsv"])
def test_a_held_out_list_beside_the_source_is_not_passed_over(read, source):
    lists = {"en/validated.tsv": table("a.wav", "t.wav"), "en/test.tsv": table("t.wav")}
    lists = {name: text.replace(",", "\t") for name, text in lists.items()}
    with pytest.raises(UserError, match=r"--split test\.tsv=none"):
        read(source, "en/clips/a.wav en/clips/t.wav", lists)
    assert len(read(f"{source} --split test.tsv=none")) == 2
    assert ("t", "test") in placed(read(f"{source} en/test.tsv"))


def test_a_test_list_that_matches_no_file_stops_the_run(read):
    with pytest.raises(UserError, match=r"--split test\.csv=skip"):
        read("c", "c/001.wav c/002.wav", {"c/test.csv": "id,text\n1,so it is"})


def test_a_link_to_a_test_folder_is_a_question(read):
    read("c", "c/a.wav other/test/t.wav")
    Path("c/more").symlink_to("../other/test")
    with pytest.raises(UserError, match="--split more="):
        read("c")


@pytest.mark.parametrize("suffix", ["lab", "trs"])
def test_transcripts_in_another_form_stop_the_run(read, suffix):
    with pytest.raises(UserError, match=rf"--split '\*\.{suffix}=skip'"):
        read("c", "c/sph/a.sph c/sph/a2.sph", {f"c/texts/{id}.{suffix}": "so" for id in ("a", "a2")})
    assert len(read(f"c --split *.{suffix}=skip")) == 2


@pytest.mark.parametrize(
    ("name", "text"), [("a.txt", "start,end,text\n0.1,1.5,so"), ("metadata.csv", "a|so it is|speaker0")]
)
def test_times_and_speakers_are_not_taken_for_words(read, name, text):
    with pytest.raises(UserError, match=name):
        read("c", "c/a.wav", {f"c/{name}": text})


def test_two_microphones_share_a_transcript(read):
    rows = read("c", "c/wav/p1/a_mic1.flac c/wav/p1/a_mic2.flac", {"c/txt/p1/a.txt": "so"})
    assert [row.text for row in rows] == ["so", "so"]


def test_a_source_inside_dev_is_asked_about_unless_that_is_in_the_home_folder(read, monkeypatch):
    with pytest.raises(UserError, match="--split dev="):
        read("dev/anna", "dev/anna/a1.wav")
    assert placed(read("dev/anna --split dev=none")) == [("a1", "train")]
    monkeypatch.setenv("HOME", str(Path.cwd()))
    assert placed(read("dev/anna")) == [("a1", "train")]
