"""Vocabularies and scoring."""

import kaldialign
import numpy as np
import pytest
import sentencepiece

from earful.evaluation.wer import bootstrap_interval
from earful.text import edits
from earful.text.edits import aligned_errors, count_errors
from earful.text.rule import TextRule
from earful.text.vocabulary import Vocabulary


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


@pytest.mark.parametrize("byte_fallback", [False, True])
def test_another_toolkits_bpe_model_in_lower_case(tmp_path, byte_fallback):
    options = {"vocab_size": 300, "hard_vocab_limit": False, "byte_fallback": byte_fallback, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["do re mi"] * 9), model_prefix=tmp_path / "a", **options
    )
    vocabulary = Vocabulary.of_bpe_model(tmp_path / "a.model")
    text = vocabulary.rule("DO Mi, é你")
    vocabulary = vocabulary if byte_fallback else vocabulary.extended([text])
    assert vocabulary.decode(vocabulary.encode(text)) == text == "do mi é你"


@pytest.mark.parametrize(
    ("tokens", "text", "expected", "new"),
    [
        ("a aɪ t tʃ", "tʃaɪ tat", "tʃ aɪ ▁ t a t ▁", ""),
        ("a ab bc", "abc", "a bc ▁", ""),  # The longest first would leave c over.
        ("a a: t a\u0303", "ta: tã", "t a: ▁ t a\u0303 ▁", ""),
        ("AA1 K CH", "ch aa1k", "CH ▁ AA1 K ▁", ""),
        ("a aɪ", "aɪ ɪx", "aɪ ▁ ɪ x ▁", "xɪ"),
    ],
)
def test_text_is_split_into_a_models_own_tokens(tokens, text, expected, new):
    model, _ = Vocabulary.of_foreign(["<pad>", "|", *tokens.split()], "<pad>", "|")
    vocabulary = model.extended([model.rule(text)])
    assert [vocabulary.tokens[id] for id in vocabulary.encode(model.rule(text))] == expected.split()
    assert vocabulary.tokens[len(model.tokens) :] == list(new)


def test_a_bpe_model_holds_its_rule(cli, corpus, tmp_path):
    command = ("bpe", "--manifest-dir", corpus / "transcribed", "--bpe-model", tmp_path / "bpe.model")
    cli(*command, "--keep-signs", ":.")
    assert Vocabulary.of_bpe_model(tmp_path / "bpe.model").rule == TextRule(keep=".:", capitals=True)
    cli(*command, "--text-rule", "as-written")
    assert Vocabulary.of_bpe_model(tmp_path / "bpe.model").rule.name == "as-written"
    assert (
        "--keep-signs has no effect"
        in cli(*command, "--text-rule=as-written", "--keep-signs=$", fails=True).err
    )


def test_the_interval_is_that_of_resampled_utterances():
    errors = np.random.default_rng(1).poisson(2, 400)
    low, high = bootstrap_interval(errors, [20] * 400)
    margin = 1.96 * errors.std() / 20 / 400**0.5
    assert (low, high) == pytest.approx(errors.mean() / 20 + np.array([-margin, margin]), abs=0.15 * margin)
    assert bootstrap_interval([3], [20]) is None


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


@pytest.mark.parametrize("window", [10**5, 200])
@pytest.mark.parametrize("missing", [slice(0), slice(100, 140), slice(-30, None)])
def test_a_long_transcript_has_its_exact_errors_without_a_large_table(monkeypatch, window, missing):
    rng, align = np.random.default_rng(0), kaldialign.edit_distance
    said = [f"{n}" for n in rng.integers(50, size=600)]
    heard = [
        word
        for right in said
        for word in rng.choice([right, "x", "", f"{right} y"], p=[0.7, 0.1, 0.1, 0.1]).split()
    ]
    del heard[missing]
    cells = []
    monkeypatch.setattr(
        kaldialign, "edit_distance", lambda a, b: cells.append(len(a) * len(b)) or align(a, b)
    )
    monkeypatch.setattr(edits, "_LARGEST_TABLE", 10**4)
    monkeypatch.setattr(edits, "_WINDOW", 4 * window)
    pair = " ".join(said), " ".join(heard)
    counts = count_errors([pair])
    assert counts["errors"] == align(said, heard)["total"] == aligned_errors(*pair).count("->")
    assert counts["character_errors"] == align(*pair)["total"] and max(cells) < 10**4
