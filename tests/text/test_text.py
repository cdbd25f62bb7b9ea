"""The text rule, vocabularies and scoring."""

import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from earful.text.normalisation import normalise
from earful.text.scoring import aligned_errors, count_errors
from earful.text.vocabulary import Vocabulary

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("  Hello,   world! ", "HELLO WORLD"),
        ("don\u2019t 'quote' well-known", "DON'T QUOTE WELL KNOWN"),
        ("cafe\u0301 caf\u00e9", "CAF\u00c9 CAF\u00c9"),
        ("नमस्ते, 你好。42", "नमस्ते 你好 42"),
    ],
)
def test_normalisation(text, expected):
    assert normalise(text) == normalise(expected) == expected


def test_characters_and_bpe_spell_what_they_can(cli, corpus, tmp_path):
    command = ("bpe", "--manifest-dir", corpus / "transcribed", "--bpe-model", tmp_path / "bpe.model")
    cli(*command)
    assert "up to date" in cli(*command).out
    characters, pieces = (
        Vocabulary.of_characters(["DO RE MI"]),
        Vocabulary.of_bpe_model(tmp_path / "bpe.model"),
    )
    assert (len(characters.encode("MI DO")), len(pieces.encode("MI DO"))) == (6, 2)
    for vocabulary in (characters, pieces):
        assert vocabulary.decode(vocabulary.encode("DORE MI")) == "DORE MI"
        assert vocabulary.encode("DO ZE") is None


@seeded
@given(st.text())
def test_normalisation_is_settled_and_ignores_the_form_of_accents(text):
    assert normalise(normalise(text)) == normalise(text) == normalise(unicodedata.normalize("NFD", text))


def test_normalisation_keeps_the_letters_of_every_script():
    assert normalise("Ça va, l\u2019e\u0301té? Привет! हिन्दी 中文。") == "ÇA VA L'ÉTÉ ПРИВЕТ हिन्दी 中文"


def test_errors_are_counted_and_aligned():
    counts = count_errors([("A B C D", "A X C"), ("E", "E F"), ("G", "")])
    assert [counts[name] for name in ("words", "errors", "substitutions", "deletions", "insertions")] == [
        6,
        4,
        1,
        2,
        1,
    ]
    assert aligned_errors("A B C D", "A X C") == "A (B->X) C (D->*)"
