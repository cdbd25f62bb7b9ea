"""Subtitles, TextGrid, ELAN, Audacity labels, STM and RTTM beside the audio."""

import math
import shlex
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from kit import ROOT, write_audio

from benchmarks.broadcast import at_level, music
from earful import UserError
from earful.audio.reading import read_audio
from earful.decoding.words import Word, as_srt, as_text, as_vtt
from earful.prepare.config import PrepareConfig
from earful.prepare.readers.sources import read_sources
from earful.prepare.readers.timed import cues


@pytest.fixture
def read(tmp_path):
    """The corpus of these files. Its recordings are empty, as no audio is decoded."""

    def run(files, audio="talk.wav", **flags):
        for name, text in (dict.fromkeys(shlex.split(audio), "") | files).items():
            (path := tmp_path / "corpus" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(text if isinstance(text, bytes) else text.encode())
        flags = {name: tuple(value.split()) if name != "encoding" else value for name, value in flags.items()}
        (parts,) = read_sources([str(tmp_path / "corpus")], PrepareConfig(**flags)).values()
        (corpus,) = parts.values()
        return corpus

    return run


def clips(corpus, *fields):
    rows = [row for row in corpus.utterances if not row.uncovered]
    return [tuple(getattr(row, field) for field in fields) if fields else row.text for row in rows]


def uncovered(corpus):
    return [row.span for row in corpus.utterances if row.uncovered]


def srt(*cues):
    def time(seconds):
        return f"00:{int(seconds // 60):02}:{seconds % 60:06.3f}".replace(".", ",")

    return "".join(f"{n}\n{time(a)} --> {time(b)}\n{text}\n\n" for n, (a, b, text) in enumerate(cues, 1))


def textgrid(tiers, short=False):
    def line(name, value):
        value = '"' + value.replace('"', '""') + '"' if isinstance(value, str) else value
        return f"{value}\n" if short else f"    {name} = {value} \n"

    text = 'File type = "ooTextFile"\nObject class = "TextGrid"\n\n' + line("xmin", 0) + line("xmax", 99)
    text += ("<exists>\n" if short else "tiers? <exists>\n") + line("size", len(tiers))
    for number, (name, rows) in enumerate(tiers.items(), 1):
        kind = "TextTier" if rows and len(rows[0]) == 2 else "IntervalTier"
        text += ("" if short else f"item [{number}]:\n") + line("class", kind) + line("name", name)
        text += line("xmin", 0) + line("xmax", 99) + line("intervals: size", len(rows))
        for place, row in enumerate(rows, 1):
            text += "" if short else f"intervals [{place}]:\n"
            text += "".join(map(line, ("xmin", "xmax", "text")[-len(row) :], row))
    return text


def eaf(tiers, media='MEDIA_URL="file:///C:/old/talk.wav"'):
    """`tiers` are by their attributes. A row is (start, end, text), or (the id of its parent, text)."""
    slots, body, number = {}, "", 0
    for attributes, rows in tiers.items():
        body += f"<TIER {attributes}>\n"
        for *place, text in rows:
            number += 1
            if len(place) == 2:
                slots |= {time: "" if isinstance(time, str) else f'TIME_VALUE="{time}"' for time in place}
                tag, where = "ALIGNABLE", 'TIME_SLOT_REF1="t{}" TIME_SLOT_REF2="t{}"'.format(*place)
            else:
                tag, where = "REF", f'ANNOTATION_REF="a{place[0]}"'
            body += f'<ANNOTATION><{tag}_ANNOTATION ANNOTATION_ID="a{number}" {where}>'
            body += f"<ANNOTATION_VALUE>{text}</ANNOTATION_VALUE></{tag}_ANNOTATION></ANNOTATION>\n"
        body += "</TIER>\n"
    order = "".join(f'<TIME_SLOT TIME_SLOT_ID="t{time}" {value}/>' for time, value in slots.items())
    return (
        f'<?xml version="1.0" encoding="UTF-8"?>\n<ANNOTATION_DOCUMENT>\n<HEADER><MEDIA_DESCRIPTOR {media}/>'
        f"</HEADER>\n<TIME_ORDER>{order}</TIME_ORDER>\n{body}</ANNOTATION_DOCUMENT>\n"
    )


def rttm(*turns):
    return "".join(f"SPEAKER talk 1 {a} {b - a} <NA> <NA> {name} <NA> <NA>\n" for a, b, name in turns)


ROWS = [(3, 5.5, 'She said "déjà vu"'), (9, 11, "so it is")]
FILES = {
    "talk.srt": srt(*ROWS),
    "talk.en.vtt": "WEBVTT - a talk\n\nSTYLE\n::cue { color: red }\n\nNOTE 10:00 was\nchecked\n\nintro\n"
    '00:03.000 --> 00:05.500 line:80%\nShe said\n"déjà vu"\n\nNOTE\nmore\n\n0:0:9.0 --> 0:0:11.0\nso it is\n',
    "talk.TextGrid": textgrid({"text": [(0, 3, ""), *ROWS], "tones": [(4, "H*")], "notes": []}),
    "grids/talk.textgrid": textgrid({"text": [(5e-05, 3, " "), *ROWS]}, short=True),
    "session.eaf": eaf({'TIER_ID="text"': [(3000, 5500, ROWS[0][2]), (9000, 11000, "so it is")]}),
    "talk.txt": '3.000000\t5.500000\tShe said "déjà vu"\n\\\t100.0\t900.0\n9,0\t11\tso it is\n',
    "all.stm": ';; A comment\ntalk 1 ann 3 5.5 <o,f0,female> She said "déjà vu"\ntalk 1 ann 9 11 so it is\n',
}
SAVED = {
    "plainly": lambda text: text.encode(),
    "on Windows": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "by Praat": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "with blank lines": lambda text: ("\n" + text.replace("\n", " \n") + "\n\n").encode(),
    "on an old Mac": lambda text: text.rstrip().replace("\n", "\r").encode(),
}


@pytest.mark.parametrize("name", FILES)
def test_each_format_gives_clips_and_the_stretches_between(read, name):
    spans = [(2.8, 5.7), (8.8, 11)] if name.endswith(("srt", "vtt")) else [(3, 5.5), (9, 11)]
    for save in SAVED.values():
        corpus = read({name: save(FILES[name])})
        assert clips(corpus, "span", "text") == [
            (span, row[2]) for span, row in zip(spans, ROWS, strict=True)
        ]
        assert uncovered(corpus) == [(0, spans[0][0]), (spans[0][1], spans[1][0]), (11, math.inf)]
        assert not corpus.rejected and not any(row.automatic for row in corpus.utterances)


@pytest.mark.parametrize("name", FILES)
def test_an_encoding_is_never_guessed(read, name):
    with pytest.raises(UserError, match=rf"{name}, line \d+ is not utf-8"):
        read({name: FILES[name].encode("cp1252")})
    assert clips(read({}, encoding="cp1252")) == [row[2] for row in ROWS]


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("talk.srt", "00:00:09,000", "00:00:9x,000", "line 6: .* not a start and an end"),
        ("talk.srt", "00:00:09,000 -->", "00:00:09,000", "line 6: .* not a start and an end"),
        ("talk.srt", "00:00:09,000 --> 00:00:11,000\n", "", "line 6: .* no times"),
        ("talk.srt", "00:00:11", "00:00:08", "line 6: it ends at 8 s"),
        ("talk.srt", FILES["talk.srt"], "<html>", "no line of times"),
        ("talk.en.vtt", "00:05.500", "00:65.500", "line 10: "),
        ("talk.TextGrid", "5.5", "five", "line 21: expected a number"),
        ("talk.TextGrid", "size = 3 \nitem", "size = 1 \nitem", "expected the end of the file"),
        ("grids/talk.textgrid", '"so it is"', "", "expected a string, and found the end"),
        ("session.eaf", "so it is", "so & it is", "line 7 is not XML"),
        ("session.eaf", 'VALUE="9000"', 'VALUE="9 s"', "line 4: '9 s'"),
        ("session.eaf", 'REF1="t9000"', 'REF1="t1"', "line 7: its time slot"),
        ("session.eaf", "<ANNOTATION_D", '<!DOCTYPE a [<!ENTITY b "c">]><ANNOTATION_D', "DOCTYPE"),
        ("talk.txt", "9,0\t", "9,0 ", "line 3: expected a start"),
        ("all.stm", "9 11", "9 so", "line 3: 'so' is not a time"),
    ],
)
def test_a_bad_cue_is_named(read, name, old, new, message):
    assert old in FILES[name]
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        read({name: FILES[name].replace(old, new)})


@pytest.mark.parametrize("times", ["3\t5", '"3.0"\t"5.0"', "3.0E+00\t5,0"])
def test_labels_as_a_spreadsheet_saves_them(read, times):
    corpus = read({"talk.txt": f'{times}\t"a ""b"""\n6\t8\tc d\n9\t10\n'})
    assert clips(corpus, "span", "text") == [((3, 5), 'a "b"'), ((6, 8), "c d")]


def test_a_huge_file_is_refused_unread(read, monkeypatch):
    monkeypatch.setattr(cues, "LARGEST_FILE", 50)
    with pytest.raises(UserError, match=r"more than 50 bytes.*--split talk\.srt=skip"):
        read({"talk.srt": "\0" * 51})


@pytest.mark.parametrize("name", [name for name in FILES if name != "talk.txt"])
def test_a_skipped_file_leaves_its_recording_whole(read, name):
    corpus = read({name: "\0"}, split=f"*{Path(name).suffix}=skip")
    assert clips(corpus, "id", "span", "text") == [("talk", None, None)] and not corpus.rejected


@pytest.mark.parametrize(
    ("written", "spoken"),
    [
        ('{\\an8}<i>Tom</i> <font color="red">&amp; Jerry</font>&nbsp;&lt;3', "Tom & Jerry <3"),
        ("[door\nslams] ♪ la la ♪", "la la"),
        ("(sighs) It is (or was) so. (Laughter)", "It is (or was) so."),
        ("DR. O'NEIL (on radio): Note: at 10:30", "Note: at 10:30"),
        ("&gt;&gt; ANN: Well - no", "Well - no"),
        ("- Yes.\n-No. - Why?", "Yes. No. Why?"),
        ("-5 degrees in\n1984", "-5 degrees in 1984"),
        ("HERE IS THE THING: IT WORKS", "HERE IS THE THING: IT WORKS"),
        ("明天\n早上", "明天早上"),
        ("【音乐】明天", "明天"),
        ("* Applaus *\nDas ist *sehr* gut.", "Das ist *sehr* gut."),
        ("It was on the\nBBC\nPHONE RINGS", "It was on the BBC"),
        ("Woman #2: Hello", "Hello"),
        ("Aber: Es geht", "Aber: Es geht"),
    ],
)
def test_only_the_spoken_words_of_a_subtitle_stay(read, written, spoken):
    assert clips(read({"talk.srt": srt((1, 3, written), (3, 5, "[music]"))})) == [spoken]


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text.replace("\n\n", "\n"),
        lambda text: text.replace("\n", "\n\n"),
        lambda text: text.replace("1\n0", "0").replace("2\n0", "0"),
        lambda text: text.replace(",", ".").replace(" --> ", "->").replace(".500", ".5"),
        lambda text: text + "3\n",
    ],
)
def test_subtitles_as_people_type_them(read, change):
    assert clips(read({"talk.srt": change(srt(*ROWS))}), "span", "text") == [
        ((2.8, 5.7), ROWS[0][2]),
        ((8.8, 11), "so it is"),
    ]


def test_cues_are_joined_up_to_the_end_of_a_sentence_and_never_across_a_gap(read):
    texts = ["a a", "b b", "c c.", "d d", "e e", "f f", "g g."]
    corpus = read(
        {"talk.srt": srt(*((3 * n, 3 * n + 3, text) for n, text in enumerate(texts)), (23, 25, "h h"))}
    )
    assert clips(corpus, "span", "text") == [
        ((0, 9), "a a b b c c."),
        ((9, 21.2), "d d e e f f g g."),
        ((22.8, 25), "h h"),
    ]


@pytest.mark.parametrize(
    ("texts", "speakers"),
    [
        (["<v Ann Lee>a", "<v.loud Ann Lee>b</v>", "<v Ben>c"], ["Ann Lee", "Ben"]),
        (["Ann Lee: a", "Ann Lee: b", "Ben: c"], ["Ann Lee", "Ben"]),
        (["ANN: a", "b", ">> c"], ["ANN", None]),
        (["[SPEAKER_00]: a", "[SPEAKER_00]: b", "[SPEAKER_01]: c"], ["talk-SPEAKER_00", "talk-SPEAKER_01"]),
        (["a", "b", "- c"], [None, None]),
    ],
)
def test_cues_are_never_joined_across_speakers(read, texts, speakers):
    corpus = read({"talk.vtt": "WEBVTT\n\n" + srt(*((n, n + 1, text) for n, text in enumerate(texts)))})
    assert clips(corpus, "text", "speaker") == list(zip(["a b", "c"], speakers, strict=True))


ROLLING = [
    (0, 2, " \nso<00:00:00.500><c> we</c>"),
    (2, 2.01, "so we\n "),
    (2.01, 3, "so we\ngo"),
    (3, 3.01, "go\n "),
    (3.01, 4, "go\ngo"),
    (4, 4.01, "go\n "),
    (4.01, 6, "go\non<00:00:05.000><c> now</c>"),
]


@pytest.mark.parametrize(
    "text",
    [
        "WEBVTT\nKind: captions\nLanguage: en\n\n"
        + srt(*ROLLING).replace("0\n", "0 align:start position:0%\n"),
        srt(*((a, b, text.replace("<c>", "").replace("</c>", "").strip()) for a, b, text in ROLLING)),
        srt((0, 3, "so we"), (2, 4, "go"), (3, 6, "go"), (4, 6, "on now")),
    ],
)
def test_rolling_captions_give_each_word_once_and_are_marked(read, text):
    assert clips(read({"talk.en.srt": text}), "span", "text", "automatic") == [
        ((0, 6), "so we go go on now", True)
    ]


def test_a_shout_is_no_sound(read):
    corpus = read({"talk.srt": srt((0, 1, "Go."), (1, 2, "No."), (2, 3, "I SAID\nGET OUT!"))})
    assert clips(corpus) == ["Go. No. I SAID GET OUT!"]


def test_a_name_may_stand_only_where_a_turn_begins(read):
    texts = ["Ann Lee: a", "b", "Rule one: c", "d", "Ben: e", "f", "g", "Ann Lee: h"]
    corpus = read({"talk.srt": srt(*((n, n + 1, text) for n, text in enumerate(texts)))})
    found = clips(corpus, "text", "speaker")
    assert found == [("a b Rule one: c d", "Ann Lee"), ("e f g", "Ben"), ("h", "Ann Lee")]


def test_a_word_that_is_said_twice_is_no_rolling_caption(read):
    corpus = read({"talk.srt": srt((0, 1, "No."), (1, 2, "No."))})
    assert clips(corpus, "text", "automatic") == [("No. No.", False)]


@pytest.mark.parametrize(
    "files",
    [
        {"talk.TextGrid": textgrid({"silences": [(0, 1, "silent"), (1, 4, "sounding")]})},
        {"talk.txt": "1.0\t4.0\tSound 1\n5.0\t9.0\tSound 2\n"},
        {"talk.txt": "1.0\t1.0\tIntro\n50.0\t50.0\tThe guest\n"},
        {"talk.chapters.vtt": "WEBVTT\n\n" + srt((0, 60, "Intro"), (60, 400, "The guest"))},
    ],
)
def test_marks_and_the_titles_of_chapters_are_no_transcripts(read, files):
    assert [(row.seconds(1), row.text) for row in read(files).utterances] == [((0, math.inf), None)]


def test_a_tier_of_silences_may_be_partly_transcribed(read):
    rows = [(0, 1, "silent"), (1, 4, "so it is"), (4, 5, "silent"), (5, 9, "sounding")]
    corpus = read({"talk.TextGrid": textgrid({"silences": rows})})
    assert clips(corpus) == ["so it is"] and uncovered(corpus) == [(4, math.inf)]


def test_a_cue_that_lacks_words_is_no_transcript(read):
    corpus = read({"talk.srt": srt((0, 2, "a b"), (2, 5, "c [&nbsp;__&nbsp;] d"), (5, 7, "e f"))})
    assert clips(corpus) == ["a b", "e f"] and uncovered(corpus)[0] == (2, 5)
    assert [place[-16:] for place in corpus.rejected] == ["talk.srt, line 6"]


@pytest.mark.parametrize(("suffix", "write"), [("srt", as_srt), ("vtt", as_vtt)])
def test_our_own_subtitles_read_back(read, suffix, write):
    texts = ("a<b R&D IT'S 2 ka:ʔ <unk> NOTE well-known 42 --> {\\an8} " * 9).split() + list("明天早上" * 9)
    words = [Word(text, n / 2, n / 2 + 0.3, 1, text.isascii() or "ʔ" in text) for n, text in enumerate(texts)]
    words.append(Word("7", 99, 99.5, 1))
    corpus = read({f"talk.{suffix}": write(words)})
    assert cues.joined(clips(corpus)).replace(" 明", "明", 1) == as_text(words)
    spans = [row.span for row in corpus.utterances]
    assert all(a[1] <= b[0] and a[1] - a[0] <= 40 for a, b in pairwise(spans))
    assert clips(read({f"talk.{suffix}": write([])}), "span", "text") == [(None, None)]


@pytest.mark.parametrize(
    ("endings", "names", "chosen"),
    [
        ("en.vtt de.vtt", "en", "en.vtt"),
        ("en-GB.srt de.srt", "EN", "en-GB.srt"),
        ("en.srt en-GB.srt", "en", "en.srt"),
        ("srt vtt", ".vtt", "vtt"),
        ("srt de.srt", "srt", "srt"),
        ("txt srt", "txt", "txt"),
        ("en.srt en.vtt de.srt de.vtt", "de srt", "de.srt"),
    ],
)
def test_of_several_files_one_is_named(read, endings, names, chosen):
    files = {f"talk.{end}": end if end == "txt" else srt((0, 2, end)) for end in endings.split()}
    with pytest.raises(UserError, match=r"talk\.wav has several transcripts.*--transcript"):
        read(files)
    assert clips(read({}, transcript=names)) == [chosen]
    with pytest.raises(UserError, match="--transcript fr has no effect"):
        read({}, transcript=f"{names} fr")


def test_a_translation_is_not_read_for_want_of_the_named_language(read):
    files = {"a.en.srt": srt((0, 2, "yes")), "b.de.srt": srt((0, 2, "ja")), "c.srt": srt((0, 2, "so"))}
    assert clips(read(files, "a.wav b.wav c.wav", transcript="en")) == ["yes", None, "so"]


def test_a_name_that_decides_nothing_is_refused(read):
    with pytest.raises(UserError, match="--transcript text has no effect"):
        read({"talk.TextGrid": FILES["talk.TextGrid"]}, transcript="text")


def test_a_tier_of_words_is_named_and_joined(read):
    words = [(0, 1, "sil"), (1, 1.4, "so"), (1.4, 1.5, "sp"), (1.5, 2, "it"), (2, 3, "<unk>"), (3, 3.5, "is")]
    files = {
        "talk.TextGrid": textgrid({"Ann - words": words, "Ann - phones": [(1, 1.2, "S")]}),
        "other.TextGrid": textgrid({"words": [], "phones": [(1, 1.2, "S")]}),
    }
    with pytest.raises(UserError, match=r"words \('sil'\), phones \('S'\).*--transcript words"):
        read(files, "talk.wav other.wav")
    assert clips(read({}, transcript="words"), "span", "text", "speaker", "tier") == [
        (None, None, None, ""),
        ((0.8, 2), "so it", "Ann", "Ann - words"),
        ((3, 3.5), "is", "Ann", "Ann - words"),
    ]


def test_tiers_that_are_named_together_are_speakers(read):
    grid = textgrid({"Ann": [(0, 2, "a b")], "Ben": [(1.9, 4, "c d")], "notes": [(0, 4, "a dog")]})
    corpus = read({"talk.TextGrid": grid}, transcript="Ann Ben")
    assert clips(corpus, "text", "speaker") == [("a b", "Ann"), ("c d", "Ben")]


INTERVIEW = {
    'TIER_ID="ref@A"': [(0, 2000, "1"), (3000, 6000, "2")],
    'TIER_ID="ref@B"': [(5000, 7000, "3"), (8000, 9000, "4")],
    'TIER_ID="tx@A" PARTICIPANT="Ann"': [(1, "a b"), (2, "c d")],
    'TIER_ID="tx@B"': [(3, "e f"), (4, "g h")],
    'TIER_ID="wd@A"': [(5, "A"), (5, "B")],
    'TIER_ID="parts@A"': [(0, "x", "aa"), ("x", 2000, "bb"), ("y", "z", "cc")],
}


def test_speakers_tiers_go_together_and_their_overlaps_lose_their_words(read):
    media = 'MEDIA_URL="file:///talk.wav" TIME_ORIGIN="500"'
    corpus = read({"talk.eaf": eaf(INTERVIEW, media)}, transcript="tx")
    assert clips(corpus, "span", "text", "speaker", "tier") == [
        ((0.5, 2.5), "a b", "Ann", "tx@A"),
        ((8.5, 9.5), "g h", "talk-B", "tx@B"),
    ]
    assert uncovered(corpus) == [(2.5, 8.5), (9.5, math.inf)]
    assert ["overlaps" in reason for reason in corpus.rejected.values()] == [True, True]
    assert clips(read({}, transcript="tx@A")) == ["a b"]


def test_the_parts_of_an_annotation_share_its_times(read):
    assert clips(read({"talk.eaf": eaf(INTERVIEW)}, transcript="wd"), "span", "text") == [((0, 2), "A B")]
    corpus = read({}, transcript="parts")
    assert clips(corpus, "span", "text") == [((0, 2), "aa bb")] and "no times" in str(corpus.rejected)


def test_tiers_that_are_named_after_their_participants_go_together(read):
    tiers = {
        'TIER_ID="Ann" PARTICIPANT="Ann" LINGUISTIC_TYPE_REF="speech"': [
            (0, 2000, "a b"),
            (5000, 7000, "e f"),
        ],
        'TIER_ID="Ben" PARTICIPANT="Ben" LINGUISTIC_TYPE_REF="speech"': [
            (2000, 4000, "c d"),
            (6000, 8000, ""),
        ],
    }
    assert clips(read({"talk.eaf": eaf(tiers)}), "text", "speaker") == [("a b", "Ann"), ("c d", "Ben")]


def test_annotations_that_refer_to_each_other_are_refused(read):
    with pytest.raises(UserError, match="refers to no annotation with times"):
        read({"talk.eaf": eaf({'TIER_ID="tx"': [(2, "a"), (1, "b")]})})


def test_stm_as_ted_lium_has_it(read):
    stm = (
        "t 1 inter_segment_gap 0 3 <o,,unknown> ignore_time_segment_in_scoring\n"
        "t 1 Al 3 5 <o,f0,male> <sil> the(2) {COUGH} { end / ends } { @ / uh } (t-3.00-5.00-F0_M-S1)\n"
        "t 1 Al 5 6 <NA> of it\n"
    )
    files = {"test/stm/t.stm": stm, "train/stm/t.stm": "t NA Bo 0 1 <NA> so\n"}
    assert clips(read(files, "test/sph/t.sph train/sph/t.sph"), "split", "text", "speaker") == [
        ("test", "the end", "Al"),
        ("test", "of it", "Al"),
        ("train", "so", "Bo"),
    ]


def test_each_side_of_a_call_has_its_own_cues(read, tmp_path):
    write_audio(tmp_path / "corpus/call.wav", np.zeros((160, 2)))
    corpus = read({"ref.stm": "call A ann 0 2 a b\ncall B ben 1 3 c d\n"}, "")
    assert clips(corpus, "channel", "text") == [(0, "a b"), (1, "c d")]
    write_audio(tmp_path / "corpus/call.wav", np.zeros((160, 1)))
    assert not clips(read({}, ""))


@pytest.mark.parametrize(
    "files", [{"test.stm": "t 1 ann 3 5 so it is"}, {"subtitles/test/t.srt": srt((3, 5, "so it is"))}]
)
def test_no_part_of_a_held_out_recording_is_for_training(read, files):
    rows = read(files, "a.wav t.wav").utterances
    assert [(Path(row.path).stem, row.split) for row in rows] == [("a", "train"), *[("t", "test")] * 3]


def test_an_answer_about_a_transcript_is_followed_or_refused(read):
    corpus = read({"ref.stm": "t 1 ann 0 5 so", "a.srt": srt(*ROWS)}, "a.wav t.wav", split="ref.stm=test")
    assert clips(corpus, "split") == [("train",), ("train",), ("test",)]
    with pytest.raises(UserError, match=r"a\.srt=test has no effect"):
        read({}, "", split="a.srt=test")


def test_held_out_audio_that_is_not_found_stops_the_run(read):
    with pytest.raises(UserError, match=r"test\.stm holds out audio that is not found"):
        read({"test.stm": "t 1 ann 3 5 so it is"}, "a.wav t_8k.wav")


def test_the_description_of_a_video_holds_no_splits(read):
    assert clips(read({"talk.info.json": '{"id": "talk", "title": "We test a night train"}'})) == [None]


def test_a_list_comes_before_a_timed_transcript(read):
    assert clips(read({"list.csv": "path,text\ntalk.wav,a b", "talk.srt": "damaged"})) == ["a b"]


def test_a_list_of_times_cuts_the_recordings_without_a_transcript(read):
    rows = "a,a.wav,1,4\nb,a.wav,5,9\nc,b.wav,1,4\nd,c.wav,1,4\n"
    files = {"cuts.csv": f"id,path,start,end\n{rows}", "b.txt": "so", "c.srt": srt((0, 2, "it is"))}
    files["events.csv"] = "path,start,end,label\nd.wav,1,2,cough\n"
    found = clips(read(files, "a.wav b.wav c.wav d.wav"), "span", "text")
    assert found == [((1, 4), None), ((5, 9), None), (None, "so"), ((0, 2), "it is"), (None, None)]


def test_a_transcript_finds_one_recording_or_says_so(read):
    assert "without audio" in str(read({"gone.srt": srt(*ROWS)}).rejected)
    with pytest.raises(UserError, match="may be of"):
        read({"a.srt": srt(*ROWS)}, "ann/a.wav ben/a.wav")


def test_of_a_video_and_its_sound_track_one_gets_the_words_and_both_the_split(read):
    corpus = read({"test/talk.srt": srt((0, 2, "so"))}, "talk.mp4 talk.wav")
    found = [(Path(path).name, text, split) for path, text, split in clips(corpus, "path", "text", "split")]
    assert found == [("talk.mp4", None, "test"), ("talk.wav", "so", "test")]


def test_a_transcript_among_recordings_is_not_of_another_folders(read):
    corpus = read({"second/01.srt": srt(*ROWS)}, "first/01.wav second/02.wav")
    assert clips(corpus) == [None, None] and "without audio" in str(corpus.rejected)


def test_rttm_gives_the_speakers_of_cues_and_of_untranscribed_speech(read):
    turns = rttm((0, 4, "ann"), (4, 8, "ben"), (7, 9, "ann"), (20, 22, "ben"), (22.5, 25, "ben"))
    assert clips(read({"talk.rttm": turns}), "span", "speaker") == [
        ((0, 4), "ann"),
        ((4, 7), "ben"),
        ((20, 25), "ben"),
    ]
    corpus = read({"talk.srt": srt((0, 2, "a"), (2, 4, "b"), (4, 6, "c"), (6, 9, "d"))})
    assert clips(corpus, "text", "speaker") == [("a b", "ann"), ("c", "ben"), (None, "ben")]


def test_speech_between_the_clips_is_kept_in_their_split_and_music_is_not(prepare, tmp_path):
    """Each recording has 4 s with words, 4 s of music, 4 s of other speech, 3 s with words, and silence."""
    tune = at_level(music(np.random.default_rng(0), 4 * 16_000), 0)
    files = {
        "train/a.TextGrid": textgrid({"text": [(0, 4, "a b"), (12, 15, "c d")], "notes": [(0, 1, "loud")]}),
        "test/t.en.srt": srt((0, 4, "a<00:00:01.000><c> b</c>"), (12, 15, "c d")),
    }
    for (name, text), voice in zip(files.items(), ["slt", "awb"], strict=True):
        said = at_level(read_audio(str(ROOT / f"earful/prepare/sample_data/{voice}.opus"), 0, 11 * 16_000), 0)
        audio = np.concatenate([said[:64_000], tune, said[64_000:], np.zeros(48_000)])
        write_audio(tmp_path / "talks" / f"{name.partition('.')[0]}.wav", audio)
        (tmp_path / "talks" / name).write_text(text)
    result = prepare(tmp_path / "talks", "--transcript", "text")
    marks = {"train": ("a", {"tier": "text"}), "test": ("t", {"automatic_transcript": True})}
    for split, (recording, custom) in marks.items():
        cuts = list(result.splits[f"talks_cuts_{split}.jsonl.gz"])
        assert {cut.recording.id for cut in cuts} == {recording}
        assert [cut.supervisions[0].text for cut in cuts] == ["a b", None, "c d"]
        assert [cut.supervisions[0].custom for cut in cuts] == [custom, None, custom]
        assert 7.3 < cuts[1].start < 8.6 and 11.4 < cuts[1].end <= 12
    assert "Rejected: 0" in result.out + result.err and "Repaired: 0" in result.out + result.err
