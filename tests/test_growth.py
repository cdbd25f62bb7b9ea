"""Work grows no faster than the input. It is counted, not timed."""

import json
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from kit import write_arpa

from earful import UserError
from earful.decoding.language_model import LanguageModelSearch
from earful.prepare import tables
from earful.text.vocabulary import Vocabulary


def test_the_report_of_many_epochs(cli, tmp_path):
    def calls(epochs):
        lines = ({"split": "valid", "update": n, "epoch": n, "loss": 1 + n} for n in range(1, epochs))
        (tmp_path / "metrics.jsonl").write_text("\n".join(map(json.dumps, lines)))
        events = []
        sys.setprofile(lambda *_: events.append(None))
        try:
            cli("report", tmp_path)
        finally:
            sys.setprofile(None)
        return len(events)

    calls(10)
    assert calls(400) < 4.5 * calls(100)


@pytest.mark.parametrize(
    ("head", "line", "tail"),
    [(["path,text", 'a.wav,"open'], "more, words", []), (["{", ' "a": ['], "  1,", ["  1]", "}"])],
)
def test_a_long_record_is_parsed_once(monkeypatch, head, line, tail):
    parsed, cells, decode = [], tables._cells, json.JSONDecoder.raw_decode
    monkeypatch.setattr(
        tables, "_cells", lambda text, separator: parsed.append(len(text)) or cells(text, separator)
    )
    monkeypatch.setattr(
        json.JSONDecoder, "raw_decode", lambda self, text: parsed.append(len(text)) or decode(self, text)
    )
    lines = [*head, *[line] * 2000, *tail]
    with pytest.raises(UserError, match="line 2 has") if not tail else nullcontext():
        assert len(list(tables.read_rows(Path("list"), enumerate(lines, 1)))) == 1
    assert 0 < sum(parsed) < 10 * sum(map(len, lines))


@pytest.mark.parametrize("bpe", [False, True])
def test_the_language_model_takes_a_long_recording_in_parts(cli, corpus, tmp_path, bpe):
    cli(
        "bpe",
        "--manifest-dir",
        corpus / "transcribed",
        "--bpe-model",
        tmp_path / "bpe.model",
        "--vocab-size",
        12,
    )
    text = " ".join(["DO", "SOL", "MI"] * 400)
    vocabulary = Vocabulary.of_bpe_model(tmp_path / "bpe.model") if bpe else Vocabulary.of_characters([text])
    path = torch.tensor([[token, token, 0, 0] for token in vocabulary.encode(text)]).flatten()
    search = LanguageModelSearch(write_arpa(tmp_path / "lm.arpa", [text]), vocabulary, 5, 0.1, 0)
    lengths, decoder = [], search._decoder
    search._decoder = lambda scores: lengths.append(scores.size(1)) or decoder(scores)
    assert search((torch.nn.functional.one_hot(path, len(vocabulary.tokens)) + 1e-4).log()) == text
    assert len(lengths) > 1 and max(lengths) <= 120 * 50
