"""A language model helps where it can, and does no harm where it cannot."""

import pytest
from kit import write_arpa

from earful.text.vocabulary import Vocabulary


@pytest.fixture
def lm(cli, tmp_path):
    def build(sentences, *flags):
        (tmp_path / "text.txt").write_text("\n".join(sentences), encoding="utf-8")
        build.result = cli("lm", tmp_path / "text.txt", "--out", tmp_path / "lm.arpa", *flags)
        return tmp_path / "lm.arpa"

    return build


@pytest.mark.parametrize("bpe", [False, True])
def test_it_settles_a_doubt_whatever_its_case(cli, planted, corpus, tmp_path, bpe):
    cli(
        "bpe",
        "--manifest-dir",
        corpus / "transcribed",
        "--bpe-model",
        tmp_path / "a.model",
        "--vocab-size",
        25,
    )
    test = planted([("DO RE", "DO MI/DO RE")], Vocabulary.of_bpe_model(tmp_path / "a.model") if bpe else None)
    arpa = write_arpa(tmp_path / "lm.arpa", ["do re"] * 20 + ["mi do"])
    assert test.decode("--lm", arpa, "--lm-weight", 0).heard == ["DO MI"]
    assert test.decode("--lm", arpa).heard == ["DO RE"]


def test_unknown_words_are_written_and_counted(planted, lm):
    result = planted([("do dore mi", "do dore mi"), ("mi mire", "mi mire")]).decode(
        "--lm", lm(["Do re.", "Mi do!"])
    )
    assert (
        result.errors == 0 and result.unknown_share == 0.4 and "40.0% of the references' words" in result.out
    )
    assert "Expect about 50.0%" in lm.result.out


@pytest.mark.parametrize(
    ("text", "flags", "heard"),
    [
        (["明早坐船去", "坐船去看海"], [], "明早坐床去玩/明早坐船去玩"),
        (["明早 坐船 去", "坐船 去 看海"], [], "明早坐床去玩/明早坐船去玩"),
        (["do re mi", "re mi do"], ["--units", "characters"], "do ri mi fa/do re mi fa"),
        (["do re mi", "re mi do"], [], "doremidorimidoremiremifa/doremidoremidoremiremifa"),
    ],
)
def test_text_without_spaces_and_models_of_characters(planted, lm, text, flags, heard):
    right = heard.split("/")[1]
    test = planted([(right, heard)])
    assert test.decode().heard != [right] == test.decode("--lm", lm(text * 3, *flags)).heard


def test_the_output_is_in_an_imported_models_own_letters(planted, lm):
    vocabulary, _ = Vocabulary.of_foreign(["<pad>", "|", *"ABIıiß<"], "<pad>", "|")
    text = "Aı Ai AI Bß <A"
    test = planted([(text, text)], vocabulary)
    for flags in ([], ["--lm", lm([text, "Aı B"], "--checkpoint", test.model)]):
        result = test.decode(*flags)
        assert (result.heard, result.words, result.errors) == ([text], 5, 0)


def test_a_blank_under_another_name_counts_as_the_blank(planted, lm):
    vocabulary, _ = Vocabulary.of_foreign(["<s>", "<pad>", "|", *"DORE"], "<pad>", "|", ["<s>"])
    test = planted([("DOO RE", "DOO RE")], vocabulary, blank=1)
    assert test.decode("--lm", lm(["DOO RE"])).heard == ["DOO RE"]


def test_weights_are_tuned_from_one_pass(planted, lm):
    """The model's text is misleading, so the best weight is none."""
    vocabulary = Vocabulary.of_characters(["DO RE MI"])
    dev = planted([("DO MI", "DO MI/DO RE")] * 2, vocabulary, name="dev")
    test, arpa = planted([("DO MI", "DO MI/DO RE")], vocabulary), lm(["DO RE"] * 9 + ["MI"])
    assert test.decode("--lm", arpa).errors == 1
    test.passes.clear()
    result = test.decode("--lm", arpa, "--tune-on", dev.cuts)
    assert (result.errors, result.settings["lm_weight"], len(test.passes)) == (0, 0, 3) and not result.err
    assert test.decode("--lm", arpa, "--tune-on", dev.cuts, "--lm-weight", 0.7).settings["lm_weight"] == 0.7
    assert "flatters" in test.decode("--lm", arpa, "--tune-on", test.cuts).err


def test_a_manifest_gives_the_model_of_its_text_and_mistakes_are_named(cli, planted, lm, tmp_path):
    expected = lm(["Do re", "mi"]).read_text()
    cli("lm", planted([("Do re", "do"), ("mi", "do")]).cuts, "--out", tmp_path / "lm.arpa")
    assert (tmp_path / "lm.arpa").read_text() == expected
    (tmp_path / "empty.txt").write_text("...")
    for text, out, message in (
        ("empty.txt", "a.arpa", "no words"),
        ("list.csv", "a.arpa", "is a table"),
        ("text.txt", "text.txt", "not written by Earful"),
    ):
        assert message in cli("lm", tmp_path / text, "--out", tmp_path / out, fails=True).err
