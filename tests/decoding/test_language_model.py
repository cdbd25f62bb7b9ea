"""A language model helps where it can, and does no harm where it cannot."""

import pytest
from kit import write_arpa

from earful.decoding.language_model import LanguageModel
from earful.decoding.lm_scorer import Weights
from earful.errors import UserError
from earful.tasks import decode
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
    assert test.decode("--lm", arpa, "--lm-weight", 0).hypotheses == ["DO MI"]
    assert test.decode("--lm", arpa).hypotheses == ["DO RE"]


def test_unknown_words_are_written_and_counted(planted, lm):
    result = planted([("do dore mi", "do dore mi"), ("mi mire", "mi mire")]).decode(
        "--lm", lm(["Do re.", "Mi do!"])
    )
    assert result.errors == 0 and result.unknown_share == 0.4 and "40.0%" in result.out
    assert "50.0%" in lm.result.out


@pytest.mark.parametrize(
    ("text", "flags", "hypothesis"),
    [
        (["明早坐船去", "坐船去看海"], [], "明早坐床去玩/明早坐船去玩"),
        (["明早 坐船 去", "坐船 去 看海"], [], "明早坐床去玩/明早坐船去玩"),
        (["do re mi", "re mi do"], ["--units", "characters"], "do ri mi fa/do re mi fa"),
        (["do re mi", "re mi do"], [], "doremidorimidoremiremifa/doremidoremidoremiremifa"),
    ],
)
def test_text_without_spaces_and_models_of_characters(planted, lm, text, flags, hypothesis):
    right = hypothesis.split("/")[1]
    test = planted([(right, hypothesis)])
    assert test.decode().hypotheses != [right] == test.decode("--lm", lm(text * 3, *flags)).hypotheses


def test_the_output_is_in_an_imported_models_own_letters(planted, lm):
    vocabulary, _ = Vocabulary.of_foreign(["<pad>", "|", *"ABIıiß<"], "<pad>", "|")
    text = "Aı Ai AI Bß <A"
    test = planted([(text, text)], vocabulary)
    for flags in ([], ["--lm", lm([text, "Aı B"], "--checkpoint", test.model)]):
        result = test.decode(*flags)
        assert (result.hypotheses, result.words, result.errors) == ([text], 5, 0)


def test_a_blank_under_another_name_counts_as_the_blank(planted, lm):
    vocabulary, _ = Vocabulary.of_foreign(["<s>", "<pad>", "|", *"DORE"], "<pad>", "|", ["<s>"])
    test = planted([("DOO RE", "DOO RE")], vocabulary, blank=1)
    assert test.decode("--lm", lm(["DOO RE"])).hypotheses == ["DOO RE"]


def test_weights_are_tuned_from_one_pass(cli, planted, lm):
    """The model's text is misleading, so the best weight is none."""
    vocabulary = Vocabulary.of_characters(["DO RE MI"])
    dev = planted([("DO MI", "DO MI/DO RE")] * 2, vocabulary, name="dev")
    test, arpa = planted([("DO MI", "DO MI/DO RE")], vocabulary), lm(["DO RE"] * 9 + ["MI"])
    assert test.decode("--lm", arpa).errors == 1
    test.passes.clear()
    result = test.decode("--lm", arpa, "--tune-on", dev.cuts)
    assert (result.errors, result.settings["lm_weight"], len(test.passes)) == (0, 0, 3) and not result.err
    assert test.decode("--lm", arpa, "--tune-on", dev.cuts, "--lm-weight", 0.7).settings["lm_weight"] == 0.7
    at_default = test.decode("--lm", arpa, "--tune-on", dev.cuts, "--lm-weight", "none")
    assert at_default.settings == result.settings
    on_itself = ["--checkpoint", test.model, "--cuts", test.cuts, "--lm", arpa, "--tune-on", test.cuts]
    assert "--tune-on" in cli("decode", *on_itself, fails=True).err


def test_cuts_that_are_tuned_on_and_scored_pass_through_the_recogniser_once(planted, lm):
    utterances = [("DO MI", "DO MI/DO RE"), ("MI", "MI"), ("DO MI MI", "DO MI MI/DO RE MI"), ("RE", "RE")]
    dev = planted(utterances, name="dev", speakers="aabb")
    result = dev.decode("--lm", lm(["DO RE"] * 9 + ["MI"]), "--tune-on", dev.cuts)
    assert (result.errors, len(dev.passes)) == (0, 4)


@pytest.mark.parametrize("speakers", ["aabb", "aaaa"])
def test_no_cut_is_scored_with_weights_that_were_tuned_on_it(planted, lm, monkeypatch, speakers):
    dev, weights = planted([("DO MI", "DO MI/DO RE")] * 4, name="dev", speakers=speakers), {}

    def tune(transcriber, cuts, rule):
        weights[chosen := Weights(len(weights), 0, 0)] = set(cuts.ids)
        return chosen

    def transcribe(cuts, transcriber):
        assert len(cuts) == 2 and weights[transcriber.weights].isdisjoint(cuts.ids)
        assert len(set(cuts.speakers)) == 1
        return original(cuts, transcriber)

    original = decode._transcribe
    monkeypatch.setattr(decode, "tune", tune)
    monkeypatch.setattr(decode, "_transcribe", transcribe)
    result = dev.decode("--lm", lm(["DO RE"] * 9 + ["MI"]), "--tune-on", dev.cuts)
    assert (result.words, result.errors, result.settings["lm_weight"]) == (8, 2, None)
    assert [(fold["cuts_to_tune_on"], fold["lm_weight"]) for fold in result.tuning] == [(2, 0), (2, 1)]


TEN = "do re mi fa sol la ti do mi sol"


@pytest.mark.parametrize("flags", [[], ["--order", 5], ["--units", "characters"]])
def test_references_that_the_model_has_seen_are_counted(planted, lm, flags):
    references = ["Fa, mi!", "fa mi re ti", f"{TEN} {TEN}", "mi fa", "fa", "la re"]
    text = ["fa mi", "re ti", f"ti ti {TEN} {TEN} ti ti"]
    result = planted([(each, TEN) for each in references]).decode("--lm", lm(text, *flags))
    assert result.references_seen_by_lm == 3 and "3 of the 6" in result.out


def test_a_reference_inside_a_paragraph_counts_as_seen(planted, lm):
    test = planted([("do re mi fa", TEN), ("do re mi sol", TEN)])
    assert test.decode("--lm", lm(["La ti. Do re mi fa. Sol la."])).references_seen_by_lm == 1


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "path,text,split\na.wav,do re,train\nb.wav,mi fa,test\nc.wav,Mi fa!,train\n"),
        ("a.tsv", "id\tnormalized_text\tusage\tspeaker\na\tdo re\t\tDev\nb\tmi fa\tValidation\tAnn\n"),
        ("a.csv", "text,is_test\ndo re,FALSE\nmi fa,TRUE\n"),
        ("a.csv", "file,text\n/test/c/train/a.wav,do re\n/test/c/dev-clean/b.wav,mi fa\n"),
        ("a.json", '{"text": "do re"}\n\n{"Text": "mi fa", "split": "dev"}\n{"text": NaN}\n'),
    ],
)
def test_the_held_out_rows_of_a_list_are_not_learnt(cli, lm, tmp_path, name, content):
    expected = lm(["do re"]).read_text()
    (tmp_path / name).write_text(content)
    cli("lm", tmp_path / name, "--out", tmp_path / "b.arpa")
    assert (tmp_path / "b.arpa").read_text() == expected


def test_held_out_sentences_are_not_learnt(cli, planted, lm, tmp_path):
    learnt = ["mi fa", "fa mi do", "Ti. Fa mi."]
    clean = lm(learnt).read_text()
    text = [*learnt, "Fa-mi!", f"ti {TEN} ti", "Ti. La la re do! Mi.", "so so do re"]
    test = planted([("fa mi", "do"), (TEN, "do"), ("la la re do", "do"), ("Re. So so do re.", "do")])
    train = planted([(each, "do") for each in [*text, "ignore_time_segment_in_scoring"]], name="train")
    comment, _, model = lm(text, "--manifest-dir", test.cuts.parent).read_text().partition("\n")
    assert model == clean
    for sources in ([train.cuts], [tmp_path / "text.txt", test.cuts]):
        assert "4 lines" in cli("lm", *sources, "--out", tmp_path / "lm.arpa").out
        assert (tmp_path / "lm.arpa").read_text() == f"{comment}\n{clean}"
    assert test.cuts.name in cli("lm", test.cuts, "--out", tmp_path / "lm.arpa", fails=True).err


def test_a_sentence_that_was_left_out_is_not_taken_for_seen(planted, lm):
    test, text = planted([("do re mi fa", "do re mi fa")]), ["do re mi do", "re re mi fa"]
    assert test.decode("--lm", lm(text)).references_seen_by_lm == 1
    assert test.decode("--lm", lm(text, "--manifest-dir", test.cuts.parent)).references_seen_by_lm == 0


@pytest.mark.parametrize(
    ("name", "content", "encoding"),
    [
        ("a.txt", "\r\ndé ré, mi \r\n\r\nfa mi\t\r\n", "utf-16"),
        ("a.txt", "dé ré, mi\rfa mi", "cp1252"),
        ("text", "ab-001 dé ré, mi\nab-002 fa mi\nab-003\n", "utf-8"),
        ("text", "ann-a dé ré, mi\nann-b fa mi\n", "utf-8"),
        ("a.txt", "id|text\nab|dé ré, mi\nid|text\nac|fa mi\n", "utf-8"),
        ("a.csv", 'Sentences,\nid, text\n1, "dé ré, mi"\n2, fa mi\n', "utf-8"),
        ("a.tsv", "id;text\nab;dé ré, mi\nac;fa mi\n", "utf-8"),
        ("a.txt", 'id,text\nab,"dé ré, mi"\nac,fa mi\n', "utf-8"),
        ("a.trn", "dé ré, mi (ab_a)\nfa mi (ab_b)\n", "utf-8"),
        ("a.txt", "Speaker\tSentence\nann\tdé ré, mi\nann\tfa mi\n", "utf-8"),
        ("a.csv", '"dé ré, mi",\n,\nfa mi,\n', "utf-8-sig"),
        ("a.csv", 'Text\n"dé ré, mi"\nfa mi\n', "utf-8"),
        ("a.csv", "Text\ndé ré, mi\nfa mi\n", "utf-8"),
        ("a.CSV", 'My corpus;\nid;text\n1;dé ré, mi\n;\n2;"fa\nmi"\n', "utf-8"),
    ],
)
def test_text_as_people_save_it(cli, lm, tmp_path, name, content, encoding):
    expected = lm(["dé ré, mi", "fa mi"], "--text-rule", "as-written").read_text()
    (tmp_path / name).write_bytes(content.encode(encoding))
    command = ["lm", tmp_path / name, "--out", tmp_path / "b.arpa", "--text-rule", "as-written"]
    if encoding == "cp1252":
        error = cli(*command, fails=True).err
        assert "line 1" in error and "--encoding" in error
        command += ["--encoding", encoding]
    cli(*command)
    assert (tmp_path / "b.arpa").read_text() == expected


def with_words(arpa, logs):
    added = "".join(f"{log}\t{'DO' * (n + 3)}\t0\n" for n, log in enumerate(logs))
    return arpa.replace("1=6", f"1={6 + len(logs)}").replace("\\1-grams:\n", f"\\1-grams:\n{added}")


@pytest.mark.parametrize(
    "rewrite",
    [
        lambda arpa: f"A model of two sentences.\n\n{arpa}".encode(),
        lambda arpa: arpa.replace("\t", "  ").replace("=", " = ").encode(),
        lambda arpa: arpa.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda arpa: arpa.replace("\n", "\r\n").encode(),
        lambda arpa: arpa.encode("utf-16"),
        lambda arpa: (
            arpa.replace("\n\n\\1", "\nngram 3=0\n\n\\1").replace("\\end", "\\3-grams:\n\\end").encode()
        ),
        lambda arpa: with_words(arpa, [-99] * 9).encode(),
        lambda arpa: with_words(arpa, ["-inf"]).encode(),
    ],
)
def test_arpa_files_of_other_tools_score_alike(tmp_path, rewrite):
    def scores(path):
        model = LanguageModel(path, Vocabulary.of_characters(["DO RE MI"]))
        return [model.score(model.start, word)[1] for word in ("DO", "MI", "DOMI")]

    usual = write_arpa(tmp_path / "usual.arpa", ["DO RE", "DO MI"])
    (tmp_path / "other.arpa").write_bytes(rewrite(usual.read_text()))
    assert scores(tmp_path / "other.arpa") == pytest.approx(scores(usual))


@pytest.mark.parametrize("floor", [[-3], [-9] * 50])
def test_words_at_a_floor_leave_unknown_words_their_share(tmp_path, floor):
    usual = write_arpa(tmp_path / "usual.arpa", ["DO RE", "DO MI"])
    (tmp_path / "other.arpa").write_text(with_words(usual.read_text(), floor))
    models = (LanguageModel(path, Vocabulary.of_characters(["DO RE MI"])) for path in tmp_path.glob("*.arpa"))
    assert len({round(model.look_ahead("")[1], 4) for model in models}) == 1


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("1=6", "1=-5", "line 2 "),
        ("2=5", "2=99999999999", "line 3 "),
        ("2=5", "2=4", "4 2-grams.* 5"),
        ("2=5", "2=0", "order 1"),
        ("2=5", "2=5\n" + "\n".join(f"ngram {n}=1" for n in range(3, 8)), "order 7"),
        ("\tDO RE", "\tDO", r"line \d+ .*2-gram"),
        ("\t<unk>\t", "x\t<unk>\t", "line 6 "),
        ("</s>", "END", "</s>"),
    ],
)
def test_a_bad_arpa_file_is_named(tmp_path, old, new, message):
    path = write_arpa(tmp_path / "lm.arpa", ["DO RE", "DO MI"])
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(UserError, match=message):
        LanguageModel(path, Vocabulary.of_characters(["DO RE MI"]))


def test_a_manifest_gives_the_model_of_its_text_and_mistakes_are_named(cli, planted, lm, tmp_path):
    expected = lm(["Do re", "mi"]).read_text()
    cli("lm", planted([("Do re", "do"), ("mi", "do")], name="train").cuts, "--out", tmp_path / "lm.arpa")
    assert (tmp_path / "lm.arpa").read_text() == expected
    assert "\ttext\t" in lm(["Text, images", "Text"]).read_text()
    (tmp_path / "empty.txt").touch()
    both = [tmp_path / "text.txt", tmp_path / "empty.txt"]
    assert str(both[1]) in cli("lm", *both, "--out", tmp_path / "a.arpa", fails=True).err
    (tmp_path / "empty.txt").write_text("...")
    (tmp_path / "talk.srt").write_text("1\n00:00:00,000 --> 00:00:01,000\ndo re")
    (tmp_path / "array.json").write_text('[{"text": "do re"}]')
    (tmp_path / "list.csv").write_text("a.wav,do re")
    (tmp_path / "commas.csv").write_text("id,text\n1,do, re")
    (tmp_path / "bars.txt").write_text("a1|do re|do re\na2|mi fa|mi fa")
    for text in ("commas.csv", "bars.txt", "empty.txt", "list.csv", "talk.srt", "array.json"):
        assert text in cli("lm", tmp_path / text, "--out", tmp_path / "a.arpa", fails=True).err
        assert not (tmp_path / "a.arpa").exists()
    text = tmp_path / "text.txt"
    assert "--out" in cli("lm", text, "--out", text, fails=True).err
    assert text.read_text() == "Text, images\nText"
