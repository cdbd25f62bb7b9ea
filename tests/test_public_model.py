"""facebook/wav2vec2-base-960h on real speech."""

import json

import pytest
import soundfile
import torch

from earful.build import load_recogniser
from earful.interop.sources import open_model

NAME = "facebook/wav2vec2-base-960h"
pytestmark = pytest.mark.slow


def test_it_makes_its_known_errors_and_has_the_logits_of_transformers(cli, shared, tmp_path):
    from transformers import AutoFeatureExtractor, AutoModelForCTC

    split, model = shared / "speech/LibriSpeech/test-clean", tmp_path / "public.pt"
    assert "no mask vector" in cli("import", NAME, model).err
    cli("prepare", split, "--manifest-dir", tmp_path)
    cli("decode", "--checkpoint", model, "--cuts", *tmp_path.glob("*_cuts_*"), "--out-dir", tmp_path)
    scores = json.loads((tmp_path / "scores.json").read_text())
    assert scores["words"] == 2459 and scores["errors"] == pytest.approx(93, abs=2)

    audio, _ = soundfile.read(min(split.rglob("*.flac")), dtype="float32")
    inputs = AutoFeatureExtractor.from_pretrained(NAME)(audio, sampling_rate=16_000, return_tensors="pt")
    ours = load_recogniser(open_model(model), model)
    with torch.no_grad():
        logits = ours.ctc.output(ours.backbone.extract_features(torch.from_numpy(audio)[None])[0])
        torch.testing.assert_close(
            logits, AutoModelForCTC.from_pretrained(NAME)(**inputs).logits, rtol=0, atol=1e-3
        )
