"""Word times, subtitles and alignment."""

import json

import pytest
import torch
from kit import write_arpa

from earful.decoding import forced_alignment
from earful.decoding.transducer_search import transducer_beam_search
from earful.decoding.words import Word, as_ctm, as_srt, as_text, as_vtt, words_of
from earful.objectives.recognition.greedy_search import Emission
from earful.objectives.recognition.transducer import TransducerHead
from earful.text.rule import AS_WRITTEN, TextRule
from earful.text.vocabulary import Vocabulary


@pytest.mark.parametrize("search", ["greedy_search", "beam_search", "lm"])
def test_each_search_gives_the_times_and_confidences(cli, planted, tmp_path, search):
    test, flags = planted([("DO RE", "DO RE/DO RO")]), ["--decoding-method", search]
    if search == "lm":
        flags = ["--lm", write_arpa(tmp_path / "lm.arpa", ["DO RE"])]
    found = json.loads(cli("transcribe", test.model, tmp_path / "test0.wav", "--format", "json", *flags).out)
    assert found["text"] == "DO RE"
    times = [[word[name] for name in ("start", "end", "confidence")] for word in found["words"]]
    assert times == [pytest.approx(row, abs=0.021) for row in ([0, 0.12, 1], [0.24, 0.36, 0.52])]


@torch.no_grad()
def test_a_transducers_searches_give_the_frame_of_each_token():
    head = TransducerHead(4, 4, 4, 1)
    for weight in head.parameters():
        weight.zero_()
    # A frame asks for its token, unless that is the last one.
    for layer, factor in (
        (head.from_encoder, 3),
        (head.from_context, -3),
        (head.embedding, 1),
        (head.output, 20),
    ):
        layer.weight[1:, 1:] = factor * torch.eye(3)
    head.output.bias[0] = 10
    hidden = torch.eye(4)[[0, 0, 2, 0, 0, 0, 1, 3, 0]]
    for (found,) in (head.greedy_search([hidden]), transducer_beam_search(head, [hidden], 4)):
        assert [(each.token, each.frame) for each in found] == [(2, 2), (1, 6), (3, 7)]


def test_the_formats(cli, planted, tmp_path):
    vocabulary = Vocabulary.of_characters(["a<b 明早"], TextRule(AS_WRITTEN))
    test, files = planted([("a", "a<b 明早"), ("a", "")], vocabulary), sorted(tmp_path.glob("*.wav"))
    expected = {
        "text": f"{files[0]}\ta<b 明早\n",
        "ctm": "test0 1 0.00 0.20 a<b 0.999\ntest0 1 0.32 0.04 明 0.999\ntest0 1 0.40 0.04 早 0.999\n",
        "srt": "1\n00:00:00,000 --> 00:00:00,440\na&lt;b 明早\n\n",
        "vtt": "WEBVTT\n\n00:00:00.000 --> 00:00:00.440\na&lt;b 明早\n\n",
    }
    for format, text in expected.items():
        assert cli("transcribe", test.model, files[0], "--format", format).out == text
    cli("transcribe", test.model, files[0], "--out-dir", tmp_path)
    assert files[0].with_suffix(".txt").read_text() == "a<b 明早\n"
    command = ("transcribe", test.model, *files, "--format", "srt")
    assert "--out-dir" in cli(*command, fails=True).err
    for _ in range(2):
        cli(*command, "--out-dir", tmp_path)
    assert [file.with_suffix(".srt").read_text() for file in files] == [expected["srt"], ""]
    files[0].with_suffix(".srt").write_text("corrected by hand")
    assert "test0.srt" in cli(*command, "--out-dir", tmp_path, fails=True).err
    assert files[0].with_suffix(".srt").read_text() == "corrected by hand"


def test_cues_are_short_and_end_at_pauses():
    starts = [3599 + 0.3 * n + 2 * (n >= 20) for n in range(23)]
    words = [Word("spoken", start, start + 0.2, 1) for start in starts]
    cues = [cue.split("\n") for cue in as_srt(words).strip().split("\n\n")]
    assert [[len(line.split()) for line in cue[2:]] for cue in cues] == [[6, 6], [6, 2], [3]]
    assert cues[2][:2] == ["3", "01:00:07,000 --> 01:00:07,800"] and as_vtt([]) == "WEBVTT\n\n"


@pytest.mark.parametrize(
    ("frames", "length", "parts"),
    [
        ([0, 4, 900, 904], 2, ["ab", "ab"]),  # A pause.
        ([0, 900], 900, ["a", "b"]),  # Tokens that are held.
        (range(0, 400, 40), 2, ["abababa", "bab"]),  # No pause, and no space.
    ],
)
def test_no_word_or_cue_spans_a_long_pause(frames, length, parts):
    found = [Emission(2 + n % 2, frame, length, 0) for n, frame in enumerate(frames)]
    words = words_of(found, Vocabulary.of_characters(["ab"]), 50)
    assert [word.text for word in words] == parts and as_text(words) == "".join(parts)
    assert max(word.end - word.start for word in words) <= 5 and as_srt(words).count("-->") == 2


def test_text_and_ids_stay_text():
    words = [Word(text, 0, 1, 1) for text in ("<i>", "R&D", "-->", "{\\an8}")]
    for subtitles in (as_srt(words), as_vtt(words)):
        assert subtitles.endswith("\n&lt;i&gt; R&amp;D --&gt; &#123;\\an8}\n\n")
    ids = {"a b": "a%20b", "a_b": "a_b", "a%20b": "a%2520b", "a\tb": "a%09b", ";;a": "%3B;a", "-5%": "-5%"}
    assert {id: as_ctm(id, words).split()[0] for id in ids} == ids


def test_align_times_the_given_words_and_ranks_wrong_transcripts_last(cli, planted, tmp_path):
    references = ["Do ré mi!", "mi do", "do re do", "do " * 50, None]
    test = planted(list(zip(references, ["do r mi", "do re", "do mi do/do re do", "do", "do"], strict=True)))
    result = cli("align", test.model, "--cuts", test.cuts, "--out-dir", tmp_path)
    assert "é" in result.err and "test3" in result.err
    ranking = [line.split("\t") for line in (tmp_path / "fit.tsv").read_text().splitlines()[1:]]
    assert [row[0] for row in ranking] == ["test0", "test2", "test1", "test3"] and ranking[2][2:] == [
        "mi do",
        "do re",
    ]
    assert (tmp_path / "words.ctm").read_text().splitlines()[:3] == [
        "test0 1 0.00 0.12 do 0.999",
        "test0 1 0.24 0.04 ré 0.999",
        "test0 1 0.40 0.12 mi 0.999",
    ]


def aligned(text, hypothesis):
    vocabulary = Vocabulary.of_characters([hypothesis], TextRule())
    path = torch.tensor([[token, token, 0, 0] for token in vocabulary.encode(hypothesis)]).flatten()
    scores = (12.0 * torch.eye(len(vocabulary.tokens))[path]).log_softmax(1)
    return forced_alignment.align_text(scores, text, vocabulary, 50)


@pytest.mark.parametrize(
    ("text", "hypothesis", "times", "fits"),
    [
        ("do 21 re", "do twenty one re", {"do": (0, 0.12), "21": (0.24, 1), "re": (1.12, 1.24)}, True),
        ("2nd -3.5%", "second minus", {"2nd": (0, 0.44), "-3.5%": (0.56, 0.92)}, True),
        ("有14个", "有十四个", {"有": (0, 0.04), "14": (0.08, 0.2), "个": (0.24, 0.28)}, True),
        ("do да", "do remi", {"do": (0, 0.12), "да": (0.24, 0.52)}, False),
        ("5", "do re mi fa sol la ti " * 2, {"5": (0, 3.4)}, False),
    ],
)
def test_a_word_that_cannot_be_spelt_has_a_time_and_a_numeral_fits(text, hypothesis, times, fits):
    found = aligned(text, hypothesis)
    assert {word.text: (word.start, word.end) for word in found.words} == times
    assert found.misfit < 0.01 if fits else found.misfit > 1


def test_a_long_text_is_aligned_in_parts(monkeypatch):
    text, hypothesis = "do re mi fa 5 sol la ti " * 20, "do re mi fa five sol lo ti " * 20
    whole = aligned(text, hypothesis)
    monkeypatch.setattr(forced_alignment, "_TOKENS_AT_ONCE", 50)
    monkeypatch.setattr(forced_alignment, "_LARGEST_TRELLIS", 100 * 400)
    assert aligned(text, hypothesis) == whole and len(whole.words) == 160
