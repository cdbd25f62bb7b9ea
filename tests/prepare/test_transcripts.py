"""The words of a clip, wherever and however its corpus keeps them."""

import json
import tracemalloc

import numpy as np
import pytest
from kit import melody, write_audio, write_media

from earful import UserError
from earful.prepare.config import PrepareConfig
from earful.prepare.readers.sources import read_sources

WORDS = "She had, déjà vu"


@pytest.fixture
def read(tmp_path):
    """The rows of a corpus of these files and of one clip, which lasts 2 s."""

    root = tmp_path / "corpus"

    def run(files, source="", clip="wav/s_1.wav", channels=1):
        write_audio(root / clip, np.zeros((32_000, channels)))
        for name, text in files.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        (parts,) = read_sources([str(root / source)], PrepareConfig()).values()
        return [row for part in parts.values() for row in part.utterances]

    return run


FORMS = {
    "TIMIT": {"wav/s_1.TXT": f"0 32000 {WORDS}\n"},
    "our own output": {"wav/s_1.txt": f"my corpus/s_1.wav\t{WORDS}\n"},
    "with its id": {"wav/s_1.txt": f"s_1 {WORDS}\n"},
    "LibriTTS": {"wav/s_1.normalized.txt": WORDS, "wav/s_1.original.txt": f'"{WORDS}"'},
    "LibriTTS with its tables": {
        "wav/s_1.normalized.txt": WORDS,
        "wav/s.trans.tsv": f"s_1\t{WORDS}!\t{WORDS}",
        "wav/s.book.tsv": f"s_1\t{WORDS}!\t{WORDS}\ttrue\t0.1",
    },
    "after the whole name": {"wav/s_1.wav.txt": WORDS},
    "AISHELL": {"transcript/aishell_transcript_v0.8.txt": f"s_0 gone\ns_1 {WORDS}\n"},
    "a part of AISHELL": {"transcript.txt": "".join(f"t_{n} so\n" for n in range(99)) + f"s_1 {WORDS}"},
    "MLS": {"transcripts.txt": f"s_1\t{WORDS}\n"},
    "Windows": {"transcripts.txt": f"\r\ns_1\t{WORDS} \r\n\r\n".encode("utf-16")},
    "with a title": {"transcripts.txt": f"Transcripts of May\n\ns_1 {WORDS}\n"},
    "paths and bars": {"train.txt": f"wav\\s_1.wav|{WORDS}\n"},
    "LJ Speech": {"metadata.csv": f"s_1|{WORDS}!|{WORDS}\n"},
    "FLEURS": {"train.tsv": f'7\ts_1.wav\t"{WORDS}\t{WORDS}\ts h e |\t32000\tFEMALE\n'},
    "a list of any name": {"notes/Sheet 1.CSV": f"My clips;\nFile;Transcription\ns_1.wav;{WORDS}\n;\n"},
    "both texts": {"l.jsonl": json.dumps({"path": "s_1", "text_original": "x", "text_normalized": WORDS})},
}


@pytest.mark.parametrize("form", FORMS)
def test_the_transcript_is_the_words_alone(read, form):
    assert [row.text for row in read(FORMS[form])] == [WORDS]


@pytest.mark.parametrize("text", ["0 100 200 she counted", "1984 was cold", "open s_1.wav now", "s_1"])
def test_words_that_resemble_a_prefix_stay(read, text):
    assert [row.text for row in read({"wav/s_1.txt": text})] == [text]


@pytest.mark.parametrize(
    "files", [{"train.txt": "s_1 3"}, {"train.scp": "s_1 wav/s_1.wav"}, {"train_labels.txt": "s_1.wav dog"}]
)
def test_labels_and_paths_are_no_words(read, files):
    assert [row.text for row in read(files)] == [None]


@pytest.mark.parametrize(
    "files",
    [
        {"list.csv": f's_1.wav,"{WORDS}"'},
        {"wav/s_1.txt": f"default\tann\t00:00:00.500\t00:00:01.250\t{WORDS}"},
        {"wav/s_1.txt": f"[00:00.000 --> 00:02.000] {WORDS}"},
        {"train.lst": f"s_1 wav/s_1.wav 2000 {WORDS}"},
        {"train.txt": f"wav/s_1.wav|ann|{WORDS}"},
        {"transcripts.txt": f"s_1 {WORDS}".encode("cp1252")},
    ],
)
def test_transcripts_that_cannot_be_read_stop_the_run(read, files):
    with pytest.raises(UserError, match=next(iter(files))):
        read(files)


@pytest.mark.parametrize("end", ["", "\n"])
def test_a_huge_transcript_is_refused_unread(read, tmp_path, end):
    read({"wav/s_1.txt": ("word " * 200 + end) * 30_000, "wav/s_1.normalized.txt": "so"})
    (tmp_path / "corpus/wav/s_1.normalized.txt").unlink()
    tracemalloc.start()
    with pytest.raises(UserError, match=r"s_1\.txt.* 1,000,000"):
        read({})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10e6


@pytest.mark.parametrize(
    ("name", "text", "spans"),
    [
        (
            "elan.txt",
            "Begin Time - hh:mm:ss.ms\tBegin Time - msec\tEnd Time - msec\ttext\tFile\n"
            "0:00:00.500\t500\t1250\tso\ts_1.eaf\n0:00:01.500\t1500\t2000\tit is\ts_1.eaf",
            [(0.5, 1.25), (1.5, 2)],
        ),
        ("l.json", '{"audio_filepath": "s_1.wav", "offset": 1, "duration": null, "text": ""}', [(1, np.inf)]),
    ],
)
def test_times(read, name, text, spans):
    for source in ("", name) if "/" not in name else [""]:
        assert [row.span for row in read({name: text}, source)] == spans


@pytest.mark.parametrize("sides", ["0 1", "1 2", "A B", "left Right", "ch0 ch1", "0.0 1.0"])
def test_each_side_of_a_call_has_its_channel(read, sides):
    first, second = sides.split()
    rows = read({"l.csv": f"path,channel,text\ns_1.wav,{second},b\ns_1.wav,{first},a"}, "l.csv", channels=2)
    assert {row.text: row.channel for row in rows} == {"a": 0, "b": 1} and rows[0].id != rows[1].id


def test_a_channel_that_may_count_from_0_or_1_is_refused(read):
    with pytest.raises(UserError, match="from 0 or from 1"):
        read({"l.csv": "path,channel\ns_1.wav,1"}, "l.csv", channels=2)


def test_videos_are_found_in_a_folder_and_by_their_stems(prepare, tmp_path):
    for seed, name in enumerate(["a.mkv", "b.MOV"]):
        write_media(tmp_path / "films" / name, [[(0, melody(1, seed))]], picture=True)
    (listing := tmp_path / "list.csv").write_text("path,text\nfilms/a,so")
    assert prepare(listing).texts == {"a": "so"}
    assert len(prepare(tmp_path / "films").splits["films_cuts_train.jsonl.gz"]) == 2
