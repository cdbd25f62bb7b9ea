"""Lists and transcripts as people, Windows and spreadsheets save them."""

import csv
import io
import json
import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from earful import UserError
from earful.prepare.corpus import ReadOptions
from earful.prepare.readers.kaldi import read_keyed
from earful.prepare.readers.lists import read_list
from earful.text.files import TextReader
from earful.text.rule import TextRule

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)
CLEAN = 'path,start,end,text\nd/é.wav,0.5,1.25,"Déjà vu, oui"\nd/b.wav,1,2,two\n'
ENCODINGS = st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"])
LINE_ENDS = st.sampled_from(["\n", "\r\n", "\r", "\n\n"])
SENTENCES = st.text(st.sampled_from("ab é中,;|\"'\t\n#=1."), max_size=12)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lists")
    (folder / "d").mkdir()
    for name in "éb":
        (folder / f"d/{name}.wav").touch()

    def run(content, reader=None):
        (folder / "list.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_list(folder / "list.csv", ReadOptions(reader or TextReader())).utterances

    run.folder = folder
    return run


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-16"),
        CLEAN.replace("/", "\\"),
        unicodedata.normalize("NFD", CLEAN),
        "Audio\nFile,export.csv\n\nsep=,\n" + CLEAN + ",,,\n",
        CLEAN + CLEAN,
        ' Path ;START (s); End;Sentence;\nd/é.wav; 0,5 ;1,250;Déjà vu, oui;\n"d/b.wav" ;1;2;two',
        'text\taudio\tstart_ms\tduration_ms\n"Déjà vu,\noui"\td/é\t500\t750\ntwo\t./d/b.wav\t1000\t1e3',
        "wav|start|end|text\nd/é.wav|0:00:00.5|0:01.25|Déjà vu, oui\nd/b.wav|1 s|2|two",
        json.dumps(list(csv.DictReader(io.StringIO(CLEAN))), indent=2),
    ],
)
def test_a_variation_reads_as_the_clean_file(read, content):
    assert read(content) == read(CLEAN)
    assert [(u.text, u.span) for u in read(CLEAN)] == [("Déjà vu, oui", (0.5, 1.25)), ("two", (1, 2))]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("a.wav,hello", "line 1"),
        ("path,text,Text\na.wav,x,y", "line 1.*text and Text"),
        ("path,text\n\na.wav,well, no", "line 3.* 3 "),
        ("path,text\na.wav,one\na.wav,two", "line 3.*line 2"),
        ('path,start\na.wav,"1,234"', "line 2.*1.234.*1234"),
        ("path,onset,offset\na.wav,1,2", "onset"),
        ("path,start\na.wav,nan", "line 2.*'nan'"),
        ("path,start\na.wav,-1", "line 2.*'-1'"),
        ("path,start,end\na.wav,,3", "line 2"),
        ('{"path": "a.wav"}\n{"path": "b.wav"\n{"path": "c.wav"}', "line 2.*JSON"),
        ('{"path": "a.wav", "text": ["x"]}', "line 1: text"),
        ('{"name": "a.wav"}', "line 1.*audio_filepath"),
        ("path,text\na.wav,é è à\n".encode() + b"b.wav,\xe9", "line 3.*utf-8"),
        (CLEAN.encode("utf-16-le"), "line 1.*utf-8"),
        pytest.param("path\n" + "x" * 2_000_000, "line 2.*1,000,000", id="long"),
    ],
)
def test_what_is_ambiguous_is_refused_with_its_line(read, content, message):
    with pytest.raises(UserError, match=f"list.csv.*{message}"):
        read(content)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("naïve “café”", "cp1252"),
        ("Привет, как ваши дела сегодня", "cp1251"),
        ("今日はとても良い天気ですね", "cp932"),
    ],
)
def test_a_legacy_encoding_is_refused_with_its_line_until_it_is_named(read, text, encoding):
    saved = f"path\ttext\na.wav\t{text}".encode(encoding)
    with pytest.raises(UserError, match=r"line 2.* --encoding"):
        read(saved, TextReader("utf-8"))
    assert read(saved, TextReader(encoding))[0].text == text


@seeded
@given(
    st.lists(SENTENCES, min_size=1, max_size=4),
    st.permutations(["path", "text", "note"]),
    st.sampled_from([",", ";", "\t", "json"]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    ENCODINGS,
    LINE_ENDS,
)
def test_what_a_program_writes_is_read_back(read, texts, names, separator, quoting, encoding, end):
    rows = [{"path": f"{number}.wav", "text": text, "note": "x"} for number, text in enumerate(texts)]
    file = io.StringIO()
    if separator == "json":
        file.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
    else:
        writer = csv.DictWriter(file, names, delimiter=separator, quoting=quoting, lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
    utterances = read(file.getvalue().replace("\n", end).encode(encoding))
    assert [u.text or "" for u in utterances] == [" ".join(text.split()) for text in texts]


@seeded
@given(
    st.lists(st.text('ab "', max_size=8), min_size=1, max_size=5),
    st.permutations(["path", "text", "note"]),
    st.sampled_from([".wav", ""]),
)
def test_stray_quotes_in_a_tsv_swallow_nothing(read, texts, names, suffix):
    rows = [{"path": f"{number}{suffix}", "text": text, "note": "x"} for number, text in enumerate(texts)]
    lines = [names, *([row[name] for name in names] for row in rows)]
    utterances = read("\n".join(map("\t".join, lines)))
    assert [(u.id, TextRule()(u.text or "")) for u in utterances] == [
        (str(n), TextRule()(t)) for n, t in enumerate(texts)
    ]


@seeded
@given(
    st.sampled_from([CLEAN, '{"path": "a.wav", "offset": 1}\n']), st.integers(0, 80), st.binary(max_size=6)
)
def test_damage_gives_no_traceback(read, clean, place, junk):
    try:
        utterances = read(clean.encode()[:place] + junk + clean.encode()[place + 1 :])
    except UserError as error:
        assert "list.csv" in str(error)
    else:
        assert all(utterance.path.startswith("/") or utterance.path.endswith("|") for utterance in utterances)


@seeded
@given(st.lists(SENTENCES, min_size=1, max_size=4), ENCODINGS, LINE_ENDS)
def test_keyed_transcripts_are_read_back(read, texts, encoding, end):
    texts = {f"utterance{number}": " ".join(text.split()) for number, text in enumerate(texts)}
    (read.folder / "text").write_bytes(
        "".join(f" {id}\t{text} {end}" for id, text in texts.items()).encode(encoding)
    )
    assert {id: text for id, (_, text) in read_keyed(read.folder / "text", TextReader()).items()} == texts


def test_nan_is_a_missing_transcript(read):
    assert read('{"path": "a.wav", "text": NaN}')[0].text is None


@pytest.mark.parametrize("old", ["/other/machine/d/b.wav", r"C:\Users\me\d\b.wav"])
def test_the_audio_root_replaces_the_folders_of_another_machine(read, old):
    (read.folder / "old.csv").write_text(f"path\n{old}\n")
    (utterance,) = read_list(read.folder / "old.csv", ReadOptions(audio_root=read.folder)).utterances
    assert utterance.path == str(read.folder / "d/b.wav")
