"""Live words: `model.stream()`, `earful transcribe --stream 1` and `earful decode --chunk-size`."""

import io
import json
import signal
import sys
from itertools import pairwise

import numpy as np
import pytest
import torch
from kit import CAUSAL, stored, syllables, write_audio

import earful
from earful.decoding.words import WordBuilder, as_text
from earful.experiment.checkpoint import write_checkpoint
from earful.objectives.recognition.greedy_search import Emission
from earful.text.vocabulary import Vocabulary

LETTERS = Vocabulary.of_characters(["DO RE MI"])
PCM = (syllables(3.1) * 2**14).astype("<i2")


@pytest.fixture
def recogniser(save):
    """Untrained, with heads that emit letters, spaces and blanks alike."""

    def make(**changes):
        changes = CAUSAL | {"objective": "recognition", "use_transducer": True, "joiner_dim": 16} | changes
        path = save(LETTERS, **changes)
        checkpoint = stored(path)
        checkpoint["model"]["transducer.output.bias"].zero_()
        checkpoint["model"]["transducer.embedding.weight"] *= 10
        checkpoint["model"]["transducer.from_encoder.weight"] *= 3
        write_checkpoint(path, checkpoint)
        return path

    return make


class Trickle(io.BytesIO):
    def read1(self, size):
        return super().read1(777)  # It ends within a sample.


@pytest.fixture
def stdin(monkeypatch):
    return lambda data: monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(Trickle(data)))


@pytest.mark.parametrize(("head", "rate"), [("ctc", 50), ("ctc", 25), ("transducer", 50)])
def test_live_words_are_those_of_the_whole_clip_in_the_same_chunks(recogniser, head, rate):
    model = earful.load(recogniser(frame_rate=rate))
    flags = {"head": head, "chunk_size": 4, "left_context_frames": 8}
    expected = model.transcribe(PCM, 16_000, **flags).words
    assert len(expected) > 2
    stream = model.stream(**flags)
    ends = [0, *sorted(np.random.default_rng(0).integers(len(PCM), size=60)), len(PCM)]
    early = [word for start, end in pairwise(ends) for word in stream.feed(PCM[start:end])]
    words = early + stream.finish()
    assert len(early) >= len(words) - 2
    assert [(w.text, w.start, w.end) for w in words] == [(w.text, w.start, w.end) for w in expected]
    assert [w.confidence for w in words] == pytest.approx([w.confidence for w in expected], abs=1e-4)
    with pytest.raises(earful.UserError, match="finished"):
        stream.feed(torch.zeros(5))


def test_a_word_is_finished_by_a_space_or_by_a_second_of_silence():
    builder = WordBuilder(LETTERS, 50)
    for frame, token in enumerate(LETTERS.encode("DO RE")[:5]):
        builder.add(Emission(token, frame, 1, 0))
    assert [as_text(builder.take_finished(frame)) for frame in (5, 55, 56, 57)] == ["DO", "", "RE", ""]


def test_the_command_prints_the_words_of_standard_input(recogniser, cli, stdin, tmp_path):
    path, audio = recogniser(), write_audio(tmp_path / "a.wav", PCM)
    expected = cli("transcribe", path, audio, "--head", "ctc", "--chunk-size", 16).out.split("\t")[1]
    assert expected != cli("transcribe", path, audio, "--head", "ctc").out.split("\t")[1]
    stdin(PCM.tobytes())
    assert cli("transcribe", path, "--stream", 1, "-", "--head", "ctc").out == expected
    stdin(PCM.tobytes())
    lines = cli("transcribe", path, "--stream", 1, "-", "--head", "ctc", "--format", "json").out.splitlines()
    assert len(lines) > 1 and " ".join(json.loads(line)["text"] for line in lines) == expected.strip()

    for data, flags, cause in (
        (audio.read_bytes(), ["--stream", 1, "-"], "a file's header"),
        (b"", ["--stream", 1, "-"], "is empty"),
        (b"", ["-"], "--stream 1 goes with -"),
        (b"", ["--stream", 1, audio], "give --chunk-size"),
        (b"", ["--stream", 1, "-", "--decoding-method", "beam_search"], "searched greedily"),
        (b"", ["--stream", 1, "-", "--precision", "bf16"], "--precision has no effect"),
        (b"", ["--stream", 1, "-", "--out-dir", tmp_path], "--out-dir has no effect"),
    ):
        stdin(data)
        assert cause in cli("transcribe", path, *flags, fails=True).err


def test_ctrl_c_ends_the_stream_with_its_last_words(recogniser, cli, stdin, monkeypatch):
    command = "transcribe", recogniser(), "--stream", 1, "-", "--head", "ctc"
    stdin(PCM.tobytes()[: 8 + 777 * 30])
    expected = cli(*command).out

    def interrupted(self, size):
        if self.tell() == 8 + 777 * 29:
            signal.raise_signal(signal.SIGINT)
        return io.BytesIO.read1(self, 777)

    monkeypatch.setattr(Trickle, "read1", interrupted)
    stdin(PCM.tobytes())
    assert cli(*command).out == expected != "\n"


def test_a_model_in_another_precision_streams(recogniser):
    stream = earful.load(recogniser()).bfloat16().stream(head="ctc")
    assert stream.feed(PCM) + stream.finish()


def test_decode_scores_a_latency_and_says_which(recogniser, cli, corpus):
    path, cuts = recogniser(), corpus / "transcribed/audio_cuts_train.jsonl.gz"
    cli("decode", "--checkpoint", path, "--cuts", cuts, "--head", "ctc", "--chunk-size", 32)
    (scores,) = path.parent.glob("decode/*-chunk_size-32/scores.json")
    settings = json.loads(scores.read_text())["settings"]
    assert (settings["chunk_size"], settings["left_context_frames"]) == (32, 64)
    offline = recogniser(causal=False)
    error = cli("decode", "--checkpoint", offline, "--cuts", cuts, "--chunk-size", 16, fails=True).err
    assert "This Conformer cannot stream" in error
