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


@pytest.mark.xfail(
    raises=AssertionError,
    strict=False,
    reason="the last layer magnifies rounding: in fp32, transformers is up to 4e-3 off its float64 result",
)
def test_its_fp32_logits_are_within_a_thousandth_of_those_of_transformers(logits):
    torch.testing.assert_close(*logits(torch.float32), rtol=0, atol=1e-3)
