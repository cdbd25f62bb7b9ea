"""Work grows no faster than the input. It is counted, not timed."""

import json
import sys
import tracemalloc
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch

from earful import UserError
from earful.decoding.ctc_search import candidates, prefix_search
from earful.prepare.readers import tables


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
        json.JSONDecoder,
        "raw_decode",
        lambda self, text, start: parsed.append(len(text) - start) or decode(self, text, start),
    )
    lines = [*head, *[line] * 2000, *tail]
    with pytest.raises(UserError, match="line 2 has") if not tail else nullcontext():
        assert len(list(tables.read_rows(Path("list"), enumerate(lines, 1)))) == 1
    assert 0 < sum(parsed) < 10 * sum(map(len, lines))


def test_the_search_keeps_no_beam_of_earlier_frames():
    def peak(frames):
        scores = torch.randn(frames, 5, generator=torch.Generator().manual_seed(0)).log_softmax(-1).numpy()
        tracemalloc.start()
        prefix_search(candidates(scores, 20), 20)
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    assert (peak(1200) - peak(200)) / 1000 < 300  # Bytes per frame, for the words. An hour is then 54 MB.
