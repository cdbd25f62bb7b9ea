"""facebook/wav2vec2-base-960h on real speech."""

import json
from pathlib import Path

import lhotse
import pytest
import soundfile
import torch

from earful.build.model import load_recogniser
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
