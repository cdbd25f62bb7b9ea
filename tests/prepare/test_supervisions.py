"""Cuts keep their own words, whether a manifest is prepared or named as it is."""

import json

import lhotse
import numpy as np
import pytest
from kit import melody, notes, write_audio
from lhotse import SupervisionSegment as Segment

from earful.data.cuts import read_cuts
from earful.data.manifest import find_manifests

CALL = [
    Segment("a", "call", 0.5, 2, 0, "hello", speaker="ann"),
    Segment("b", "call", 2.2, 3, 1, "hi", speaker="bo"),
]


@pytest.fixture(params=["prepared", "as it is"])
def read(request, cli, tmp_path):
    def table(cuts, name="cuts.jsonl.gz"):
        lhotse.CutSet(list(cuts)).to_file(tmp_path / name)
        if request.param == "as it is":
            return read_cuts([tmp_path / name])
        table.result = cli("prepare", tmp_path / name, "--manifest-dir", tmp_path / "out")
        return read_cuts(find_manifests(tmp_path / "out"))

    return table


def call(folder, files=1):
    sides = [melody(8, 1), melody(8, 2)]
    recording = lhotse.Recording.from_file(write_audio(folder / "call.wav", np.stack(sides, 1)))
    if files == 2:
        paths = [str(write_audio(folder / f"side{n}.wav", side)) for n, side in enumerate(sides)]
        recording.sources = [lhotse.AudioSource("file", [n], path) for n, path in enumerate(paths)]
    return recording


def assert_is_the_call(cuts):
    assert list(zip(cuts.texts, cuts.speakers, strict=True)) == [("hello", "ann"), ("hi", "bo")]
    for row, (first, end) in enumerate([(8000, 40_000), (35_200, 83_200)]):
        np.testing.assert_allclose(cuts.audio(row), melody(8, row + 1)[first:end], atol=1e-4)


@pytest.mark.parametrize(("files", "name"), [(1, "cuts.jsonl.gz"), (2, "cuts.json")])
def test_each_side_of_a_call_is_a_cut(read, tmp_path, files, name):
    cut = call(tmp_path, files).to_cut()
    cut.supervisions = CALL
    assert_is_the_call(read([cut], name))


@pytest.fixture
def talk(tmp_path):
    cut = lhotse.Recording.from_file(write_audio(tmp_path / "talk.wav", melody(12))).to_cut()
    spans = {"one": (0.5, 2), "two": (2.2, 3), "three": (9, 2)}
    cut.supervisions = [Segment(text, "talk", *span, 0, text) for text, span in spans.items()]
    return lhotse.CutSet([cut])


@pytest.mark.parametrize("context", [None, 3.4])
def test_a_neighbour_that_overlaps_adds_no_words(read, talk, context):
    cuts = list(talk.trim_to_supervisions(min_duration=context))
    if context:
        cuts = [cut.with_id(id) for cut, id in zip(cuts, ["one", "two", "three"], strict=True)]
    assert len(cuts[0].supervisions) == 2 and sorted(read(cuts).texts) == ["one", "three", "two"]


def test_a_window_through_a_supervision_has_no_transcript(read, talk, caplog):
    cuts = read(talk.cut_into_windows(4))
    assert list(cuts.texts) == ["", "", "three"] and len(cuts.transcribed("here", "")) == 1
    assert "2 cuts" in caplog.text


@pytest.mark.parametrize("named", [["recordings"], ["supervisions"], ["recordings", "supervisions"], []])
def test_recordings_with_supervisions(cli, tmp_path, named):
    (folder := tmp_path / "lhotse").mkdir()
    lhotse.RecordingSet([call(tmp_path, 2)]).to_file(folder / "calls_recordings_dev.jsonl.gz")
    lhotse.SupervisionSet([*CALL, Segment("c", "lost", 0, 1)]).to_file(
        folder / "calls_supervisions_dev.jsonl.gz"
    )
    sources = [folder / f"calls_{kind}_dev.jsonl.gz" for kind in named] or [folder]
    cli("prepare", *sources, "--manifest-dir", tmp_path / "out")
    assert_is_the_call(read_cuts(find_manifests(tmp_path / "out", "dev")))
    assert "without audio (lost)" in str(notes(tmp_path / "out"))
    (folder / "calls_recordings_dev.jsonl.gz").unlink()
    assert "name no audio" in cli("prepare", *folder.iterdir(), "--manifest-dir", tmp_path, fails=True).err


@pytest.mark.parametrize("form", ["csv", "json", "nested json"])
def test_speechbrain(prepare, tmp_path, form):
    write_audio(tmp_path / "data/a.wav", audio := melody(4, rate=8000), 8000)
    rows = {"u1": (4000, 20_000, "one"), "u2": (0, 0, "all of it")}
    if form == "csv":
        lines = [
            f"{id},2.0,$data_root/a.wav,{start},{stop},ann,{words}"
            for id, (start, stop, words) in rows.items()
        ]
        text = "\n".join(["ID,duration,wav,start,stop,spk_id,words", *lines])
    else:
        table = {id: {"start": start, "stop": stop} for id, (start, stop, _) in rows.items()}
        for id, bounds in table.items():
            place = (
                {"wav": "{data_root}/a.wav", **bounds}
                if form == "json"
                else {"wav": {"file": "{data_root}/a.wav", **bounds}}
            )
            table[id] = place | {"length": 2.0, "spk_id": "ann", "words": rows[id][2]}
        text = json.dumps(table, indent=2)
    (listing := tmp_path / f"train.{form.split()[-1]}").write_text(text)
    result = prepare(listing, "--audio-root", tmp_path / "data")
    assert result.texts == {"u1": "one", "u2": "all of it"} and result.speakers["u1"] == "ann"
    assert [(cut.start, cut.duration) for cut in result.cuts.values()] == [(0.5, 2), (0, len(audio) / 8000)]


def test_a_count_of_words_is_no_transcript_and_an_empty_cell_is_a_missing_one(prepare, tmp_path):
    for name in "ab":
        write_audio(tmp_path / f"{name}.wav", melody(1))
    (tmp_path / "x.csv").write_text("path,words\na.wav,3")
    (tmp_path / "y.csv").write_text("path,text\nb.wav,")
    assert prepare(tmp_path / "x.csv", tmp_path / "y.csv").texts == {"a": None, "b": None}
