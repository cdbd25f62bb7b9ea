"""facebook/wav2vec2-base-960h on real speech."""

import json
from pathlib import Path

import pytest
import soundfile
import torch

from earful.build import load_recogniser
from earful.interop.sources import open_model

NAME = "facebook/wav2vec2-base-960h"
SPLIT = "speech/LibriSpeech/test-clean"
pytestmark = pytest.mark.slow


def test_it_makes_its_known_errors(cli, shared, tmp_path):
    split, model = shared / SPLIT, tmp_path / "public.pt"
    assert "no mask vector" in cli("import", NAME, model).err
    cli("prepare", split, "--manifest-dir", tmp_path)
    cli("decode", "--checkpoint", model, "--cuts", *tmp_path.glob("*_cuts_*"), "--out-dir", tmp_path)
    scores = json.loads((tmp_path / "scores.json").read_text())
    assert scores["words"] == 2459 and scores["errors"] == pytest.approx(93, abs=2)


@torch.no_grad()
def test_it_has_the_logits_of_transformers(shared):
    """The last layer magnifies rounding: in fp32, transformers is up to 4e-3 off its own float64 result."""
    from transformers import AutoFeatureExtractor, AutoModelForCTC

    audio, _ = soundfile.read(min((shared / SPLIT).rglob("*.flac")), dtype="float32")
    inputs = AutoFeatureExtractor.from_pretrained(NAME)(audio, sampling_rate=16_000, return_tensors="pt")
    exact = AutoModelForCTC.from_pretrained(NAME).double()(inputs.input_values.double()).logits
    ours = load_recogniser(open_model(Path(NAME)), Path(NAME))
    for dtype, tolerance in ((torch.float32, 1e-3 * exact.abs().max()), (torch.float64, 1e-4)):
        features, _ = ours.to(dtype).backbone.extract_features(torch.from_numpy(audio).to(dtype)[None])
        assert (ours.ctc.output(features) - exact).abs().max() < tolerance
