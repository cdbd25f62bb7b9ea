"""Exports in int8, their trial on cuts, and the programs that run them without torch."""

import json
import subprocess
import sys
from difflib import SequenceMatcher
from types import SimpleNamespace

import onnx
import pytest
import soundfile
import torch
from kit import CAUSAL, ROOT, W2V_BERT, melody

import earful
from earful.interop.exportable import Exportable
from earful.interop.onnx_stream import open_stream
from earful.interop.sources import open_model
from earful.models.chunks import Chunks
from earful.tasks import export
from earful.tasks.export_trial import is_clearly_worse
from earful.text.vocabulary import Vocabulary

LETTERS = Vocabulary(["<blank>", "<unk>", "▁", *"DOREMI"])
SMALL = {"objective": "recognition", "encoder_layers": 1}
WITHOUT_TORCH = "import runpy, sys; sys.modules.update(torch=None, earful=None); del sys.argv[0]; "
SHERPA = """
import sys, sherpa_onnx, soundfile
recognizer = getattr(sherpa_onnx.OfflineRecognizer, sys.argv[1])(sys.argv[2], sys.argv[3])
streams = [recognizer.create_stream() for _ in sys.argv[4:]]
for stream, path in zip(streams, sys.argv[4:]):
    stream.accept_waveform(16000, soundfile.read(path, dtype="float32")[0])
recognizer.decode_streams(streams)
for stream in streams:
    print(*stream.result.text.split())
"""
SHERPA_STREAM = """
import sys, sherpa_onnx, soundfile
recognizer = sherpa_onnx.OnlineRecognizer.from_wenet_ctc(
    sys.argv[2], sys.argv[1], chunk_size=8, num_left_chunks=3, feature_dim=20
)
stream = recognizer.create_stream()
stream.accept_waveform(16000, soundfile.read(sys.argv[3], dtype="float32")[0])
while recognizer.is_ready(stream):
    recognizer.decode_stream(stream)
print(*recognizer.get_result(stream).split())
"""


def python(*arguments):
    """In a child, which sherpa-onnx ends if it dislikes a model."""
    done = subprocess.run([sys.executable, "-c", *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


@pytest.fixture
def files(tmp_path):
    """Loud, and so quiet that the epsilon of a normalisation matters."""
    paths = [tmp_path / "loud.wav", tmp_path / "quiet.wav"]
    for path, audio in zip(paths, (melody(2.013), 3e-4 * melody(1.5, 1)), strict=True):
        soundfile.write(path, audio, 16_000, "FLOAT")
    return paths


@pytest.mark.slow
def test_int8_spares_the_mel_filters_and_runs_without_torch(cli, save, files, tmp_path):
    model, out = save(LETTERS, frontend="fbank", **SMALL), tmp_path / "out/model.onnx"
    texts = [result.text for result in earful.load(model).transcribe(files)]
    (tmp_path / "test.jsonl").write_text(json.dumps({"path": files[0].name, "text": texts[0] + " X" * 60}))
    cli("prepare", tmp_path / "test.jsonl", "--manifest-dir", tmp_path / "manifests")
    (cuts,) = tmp_path.glob("manifests/*_cuts_*")
    printed = cli("export", model, out, "--int8", 1, "--cuts", cuts).out
    assert printed.count("MB") == printed.count("real time") == printed.count("WER") == 2
    assert "(60 errors" in printed.partition("export int8")[0]
    assert sorted(path.name for path in out.parent.iterdir()) == ["model.onnx", "tokens.txt"]
    assert out.with_name("tokens.txt").read_text().startswith("<blank> 0\n<unk> 1\n▁ 2\nD 3\n")
    assert not [path for path in (bytes(ROOT), bytes(tmp_path)) if path in out.read_bytes()]
    weights = onnx.load(out).graph.initializer
    rounded = [tuple(w.dims) for w in weights if w.data_type == onnx.TensorProto.INT8 and len(w.dims) == 2]
    assert sorted(rounded) == [(32, 32), (32, 64), (32, 96), (64, 32)]

    run = WITHOUT_TORCH + "runpy.run_path(sys.argv[0])"
    (line,) = python(run, ROOT / "examples/transcribe_onnx.py", out, files[0])
    assert SequenceMatcher(None, line.partition("\t")[2], texts[0]).ratio() > 0.9


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("from_omnilingual_asr_ctc", {"do_normalize": True, "normalize_eps": 1e-7, "frontend": "fbank"}),
        ("from_w2v_bert_ctc", W2V_BERT | {"num_mel_bins": 80, "frame_rate": 25}),
    ],
)
def test_sherpa_onnx_gives_our_words(cli, save, files, tmp_path, kind, changes):
    half_silent = Vocabulary([*LETTERS.tokens, *(f"<unnamed-{number}>" for number in range(7))])
    model, out = save(half_silent, **SMALL | changes), tmp_path / "model.onnx"
    assert kind in cli("export", model, out, "--format", "sherpa-onnx").out
    ours = [result.text for result in earful.load(model).transcribe(files)]
    assert python(SHERPA, kind, out, tmp_path / "tokens.txt", *files) == ours and all(ours)


@pytest.mark.slow
def test_a_streaming_export_gives_the_pass_of_training_and_runs_in_sherpa_onnx(cli, save, tmp_path):
    chunks = {"chunk_size": [8], "left_context_frames": [24]}
    model = save(LETTERS, **SMALL | CAUSAL | chunks | {"frame_rate": 25, "encoder_layers": 2})
    audio = torch.from_numpy(melody(2.2)).float()[: 13 * 8 * 320 + 240]  # Whole chunks.
    assert "from_wenet_ctc" in cli("export", model, tmp_path / "m.onnx", "--format", "sherpa-onnx").out

    source = Exportable(open_model(model), model, False, silent_as_blank=True).train()
    expected = source.head(source.backbone.extract_features(audio[None])[0])[0]
    source.chunks = Chunks(8, 24)
    (output,) = open_stream(source, tmp_path / "m.onnx")([audio[:-240]])
    torch.testing.assert_close(output[:-8], expected[:-8], atol=1e-4, rtol=0)  # The last chunk had silence.

    soundfile.write(tmp_path / "a.wav", torch.cat([audio, torch.zeros(400)]), 16_000, "FLOAT")
    ours = earful.load(model).transcribe(audio, 16_000, chunk_size=8).text
    assert python(SHERPA_STREAM, tmp_path / "m.onnx", tmp_path / "tokens.txt", tmp_path / "a.wav") == [ours]
    assert len(ours) > 5


def test_what_sherpa_onnx_or_int8_cannot_serve_is_refused(cli, save, tmp_path):
    def refusal(model, *flags):
        return cli("export", model, tmp_path / "out", *flags, fails=True).err

    sherpa = "--format", "sherpa-onnx"
    assert "--do-normalize 1" in refusal(save(LETTERS, **SMALL), *sherpa)
    assert "Transformer cannot stream" in refusal(save(LETTERS, **SMALL), *sherpa, "--chunk-size", 16)
    uneven = "--chunk-size", 24, "--left-context-frames", 64
    assert "multiple of 24" in refusal(save(LETTERS, **SMALL | CAUSAL), *sherpa, *uneven)
    assert "only recognisers" in refusal(save(do_normalize=True), *sherpa)
    assert "SIL" in refusal(save(Vocabulary(["<blank>", "SIL", "a"]), do_normalize=True, **SMALL), *sherpa)
    assert "--int8 has no effect" in refusal(save(), "--int8", 1)
    assert [path.name for path in tmp_path.iterdir()] == ["saved.pt"]


@pytest.fixture
def untraced(monkeypatch):
    """Tracing is slow, so the export is the model itself, and its int8 version favours one token."""

    def write(model, path):
        path.write_text("graph")
        return model.run

    def read(model, path):
        return lambda rows: [
            row + untraced.bias * (torch.arange(row.size(1)) == 2) for row in model.run(rows)
        ]

    untraced = SimpleNamespace(bias=0)
    monkeypatch.setitem(export._WRITERS, "onnx", write)
    monkeypatch.setitem(export._GRAPH_READERS, "onnx", read)
    monkeypatch.setattr(export, "quantise", lambda path, backbone: None)
    return untraced


def test_a_worse_export_leaves_nothing_and_an_earlier_one_stays(cli, save, files, untraced, tmp_path):
    model, folder = save(LETTERS, **SMALL), tmp_path / "out"
    text = earful.load(model).transcribe(files[0]).text
    (tmp_path / "test.jsonl").write_text(json.dumps({"path": files[0].name, "text": text}))
    cli("prepare", tmp_path / "test.jsonl", "--manifest-dir", tmp_path / "manifests")
    (cuts,) = tmp_path.glob("manifests/*_cuts_*")
    assert "--cuts" in cli("export", model, folder / "a.onnx", "--int8", 1).err
    cli("export", model, folder / "b.onnx", "--int8", 1, "--cuts", cuts)
    before = {path.name: path.read_bytes() for path in folder.iterdir()}
    assert sorted(before) == ["a.onnx", "b.onnx", "tokens.txt"]

    untraced.bias = 9
    command = "export", model, folder / "c.onnx", "--int8", 1
    assert "where its source makes 0" in cli(*command, "--cuts", cuts, fails=True).err
    assert "deviates" in cli(*command, fails=True).err
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == before

    other = save(Vocabulary(["<blank>", "A"]), **SMALL)
    assert "d.tokens.txt" in cli("export", other, folder / "d.onnx").err
    assert (folder / "d.tokens.txt").read_text() == "<blank> 0\nA 1\n"
    assert (folder / "tokens.txt").read_bytes() == before["tokens.txt"]


def test_only_a_large_and_consistent_rise_is_clearly_worse():
    words = [20] * 100
    assert is_clearly_worse([1] * 100, [1, 2] * 50, words)
    assert not is_clearly_worse([10] * 100, [10, 11] * 50, words)
    assert not is_clearly_worse([0] * 100, [0] * 99 + [2], words)
    assert not is_clearly_worse([1, 2] * 50, [1] * 100, words)
