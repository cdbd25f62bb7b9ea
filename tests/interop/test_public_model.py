"""facebook/wav2vec2-base-960h on real speech."""

import json
from itertools import cycle, islice
from pathlib import Path

import lhotse
import numpy as np
import pytest
import soundfile
import torch
from kit import write_audio

from earful.config.model import load_recogniser
from earful.interop.sources import open_model

NAME = "facebook/wav2vec2-base-960h"
SPLIT = "speech/LibriSpeech/test-clean"
pytestmark = pytest.mark.slow


def test_it_makes_its_known_errors(cli, shared, tmp_path):
    """On every sixth utterance, transformers makes 15 errors."""
    split, model = shared / SPLIT, tmp_path / "public.pt"
    assert "no mask vector" in cli("import", NAME, model).err
    cli("prepare", split, "--manifest-dir", tmp_path)
    cuts = sorted(lhotse.load_manifest(*tmp_path.glob("*_cuts_*")), key=lambda cut: cut.id)
    lhotse.CutSet(cuts[::6]).to_file(tmp_path / "some.jsonl")
    cli("decode", "--checkpoint", model, "--cuts", tmp_path / "some.jsonl", "--out-dir", tmp_path)
    scores = json.loads((tmp_path / "scores.json").read_text())
    assert (scores["words"], scores["errors"]) == (387, 15)


@pytest.fixture
def logits(shared):
    """dtype -> our logits of one utterance, and transformers'."""
    from transformers import AutoFeatureExtractor, AutoModelForCTC

    audio, _ = soundfile.read(min((shared / SPLIT).rglob("*.flac")), dtype="float32")
    inputs = AutoFeatureExtractor.from_pretrained(NAME)(audio, sampling_rate=16_000, return_tensors="pt")
    ours, theirs = load_recogniser(open_model(Path(NAME)), Path(NAME)), AutoModelForCTC.from_pretrained(NAME)

    @torch.no_grad()
    def both(dtype):
        features, _ = ours.to(dtype).backbone.extract_features(torch.from_numpy(audio).to(dtype)[None])
        return ours.ctc.output(features), theirs.to(dtype)(inputs.input_values.to(dtype)).logits

    return both


def test_it_has_the_logits_of_transformers(logits):
    (single, _), (double, exact) = logits(torch.float32), logits(torch.float64)
    assert (single - exact).abs().max() < 1e-3 * exact.abs().max()
    assert (double - exact).abs().max() < 1e-4


@pytest.fixture
def few(cli, shared, tmp_path):
    """Six short utterances: the cuts, and a function that stores some as a manifest."""
    cli("prepare", shared / SPLIT, "--manifest-dir", tmp_path)
    cuts = sorted(lhotse.load_manifest(*tmp_path.glob("*_cuts_*")), key=lambda cut: cut.id)

    def store(cuts):
        lhotse.CutSet(cuts).to_file(tmp_path / "few.jsonl")
        return tmp_path / "few.jsonl"

    return [cut for cut in cuts if 3 < cut.duration < 5][::3][:6], store


def test_word_times_hold_inside_a_long_recording(cli, few, tmp_path):
    """Of one speaker: beside other voices this model hears other words, with or without chunks."""
    speaker = few[0][4].supervisions[0].speaker
    others = lhotse.load_manifest(*tmp_path.glob("*_cuts_*")).filter(
        lambda cut: cut.supervisions[0].speaker == speaker and cut.id != few[0][4].id
    )
    cuts = list(islice(cycle(others), 5))
    cuts.insert(4, few[0][4])
    clips = [soundfile.read(cut.recording.sources[0].source, dtype="float32")[0] for cut in cuts]
    files = [
        write_audio(tmp_path / name, audio)
        for name, audio in (("a.flac", clips[4]), ("b.flac", np.concatenate(clips)))
    ]
    printed = cli("transcribe", NAME, *files, "--format", "json", "--chunk-duration", 8).out
    alone, inside = (json.loads(line)["words"] for line in printed.splitlines())
    offset = sum(map(len, clips[:4])) / 16_000
    inside = [word for word in inside if 0 < word["start"] - offset < cuts[4].duration]
    assert [word["word"] for word in inside] == [word["word"] for word in alone] and len(alone) > 10
    for edge in ("start", "end"):
        assert [word[edge] - offset for word in inside] == pytest.approx(
            [word[edge] for word in alone], abs=0.1
        )


def test_align_puts_swapped_transcripts_last(cli, few, tmp_path):
    cuts, store = few
    first, second = (cut.supervisions[0] for cut in cuts[1:3])
    first.text, second.text = second.text, first.text
    cli("align", NAME, "--cuts", store(cuts), "--out-dir", tmp_path)
    last = (tmp_path / "fit.tsv").read_text().splitlines()[-2:]
    assert {line.split("\t")[0] for line in last} == {cut.id for cut in cuts[1:3]}
