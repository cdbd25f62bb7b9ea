"""Text keeps its spelling."""

import logging
import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from earful.evaluation.scoring_rule import ScoringRule
from earful.text.rule import AS_WRITTEN, UPPER_CASE, TextRule
from earful.text.survey import survey

PERSIAN, GEORGIAN = "می\u200cروم", "გამარჯობა"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("  Hello,   world! ", "hello world"),
        ("sınır sinir Buße Busse", "sınır sinir buße busse"),
        ("İğne iğne i\u0307ğne FLOẞ Floß", "iğne iğne iğne floß floß"),
        ("IŞIK ışık İki", "ışık ışık iki"),
        (
            "Ich bin in Diyarbakır, in ihrer Heimat, nicht in Irland",
            "ich bin in diyarbakır in ihrer heimat nicht in irland",
        ),
        ("col·legi ka:ʔ k'i' well-known 'tis", "col·legi ka:ʔ k'i' well-known 'tis"),
        ("said: 'well - no--yes,' don\u2019t \u2018go\u2019 ' ·", "said well no yes don't go"),
        (f"{PERSIAN}\u200c {GEORGIAN}!", f"{PERSIAN} {GEORGIAN}"),
        (
            f"DO RE {GEORGIAN[:1]} MI FA SOL LA STRAßE ÉTÉ HI THERE",
            f"DO RE {GEORGIAN[:1]} MI FA SOL LA STRAßE ÉTÉ HI THERE",
        ),
        ("<breath> ja [door slams]", "ja"),
        ("ΟΔΟΣ οδος", "οδος οδος"),
        ("cafe\u0301 caf\u00e9 so\u00adft", "caf\u00e9 caf\u00e9 soft"),
        ("नमस्ते, 你好。42", "नमस्ते 你好 42"),
    ],
)
def test_the_default_rule(text, expected):
    assert TextRule.for_texts([text])(text) == expected


@pytest.mark.parametrize(
    ("rule", "text", "expected"),
    [
        (TextRule(AS_WRITTEN), " Sayf  sayf $ams <ilaY, [x]", "Sayf sayf $ams <ilaY, [x]"),
        (TextRule(keep="$:S"), "Sayf $ams ka: Hi!", "Sayf $ams ka: hi"),
        (TextRule(keep="<>"), "<a> [door]", "<a>"),
        (TextRule(UPPER_CASE), "don\u2019t 'quote' well-known Buße <ja>", "DON'T QUOTE WELL KNOWN BUSSE JA"),
        (TextRule.for_alphabet("ABCDEFI'"), "Dé-Jà b'a", "DÉ JÀ B'A"),
        (TextRule.for_alphabet("ABCDEFIıiß<"), "Aı Ai AI aß <b <unk>", "Aı Ai AI Aß <B"),
        (TextRule.for_alphabet("abcABC,."), "Ab, BA.", "ab ba"),
    ],
)
def test_other_rules(rule, text, expected):
    assert rule(text) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Well-known, isn\u2019t it? [door 3] <breath>", "well known isn't it"),
        ("IŞIK ışık İki Buße", "ışık ışık iki buße"),
        ("It fell -3.5% from 1,000.", "it fell -3.5% from 1,000"),
        ("(\u22123,5 %) +2 .5 1\u202f000 €, $4.20", "-3,5% +2 .5 1000€ $4.20"),
        ("At 12:30, 3/4 of 3-5 B-52s, in 1990. 7 more", "at 12:30 3/4 of 3 5 b 52s in 1990 7 more"),
        ("涨了3.5%的", "涨了3.5%的"),
    ],
)
def test_the_scoring_rule(text, expected):
    rule = ScoringRule.for_references([text])
    assert rule(text) == rule(expected) == expected


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(
    st.text() | st.text("aİIıßΣ'-:\u200d\u0307<>[] "),
    st.sampled_from(
        [TextRule(), TextRule(capitals=True, turkic=True), TextRule(AS_WRITTEN), TextRule(UPPER_CASE)]
    ),
)
def test_a_rule_is_settled_and_ignores_the_form_of_accents(text, rule):
    assert rule(rule(text)) == rule(text) == rule(unicodedata.normalize("NFD", text))


def test_the_survey_counts_what_goes_and_warns_of_a_transliteration(caplog):
    caplog.set_level(logging.INFO, "earful")
    survey([f"Ja, ja, don\u2019t! <breath> {PERSIAN}"], TextRule())
    assert "' a d j n o t " in caplog.text and "U+200C" in caplog.text and "WARNING" not in caplog.text
    assert "Removed 3 signs: , 2, ! 1." in caplog.text and "Removed 1 tags: <breath> 1." in caplog.text
    for rule in (TextRule(AS_WRITTEN), TextRule(keep="$"), TextRule()):
        assert "WARNING" not in caplog.text
        survey(["Sayf sayf $ams"], rule)
    assert "$ams becomes ams" in caplog.text
