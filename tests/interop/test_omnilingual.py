"""Omnilingual ASR's files.

fairseq2 0.6 wrote the two models in stored/omnilingual, and their outputs in expected.pt. They have the
architectures `1b` and `300m` of omnilingual-asr 0.2, with tiny sizes and random weights.
"""

import shutil
from pathlib import Path

import pytest
import torch
from kit import assert_near, stored

from earful.config.model import ModelSettings, load_recogniser
from earful.errors import UserError
from earful.interop.sources import open_model
from earful.objectives.recognition.greedy_search import tokens_of
from earful.progress import AFTER_TRAINING

FILES = Path(__file__).parents[1] / "stored/omnilingual"
EXPECTED = stored(FILES / "expected.pt")
AUDIO = EXPECTED["audio"][None]


@torch.no_grad()
def test_the_pretrained_model_and_its_head_compute_what_fairseq2_does():
    checkpoint = open_model(FILES / "w2v.pt")
    model = ModelSettings.of(checkpoint).build(None).eval()
    model.load_state_dict(checkpoint["model"])
    features = model.backbone.extract_features(AUDIO)[0][0]
    assert_near(features, EXPECTED["features"])
    assert_near(model.context_projection(features), EXPECTED["predictions"])
    quantised = model.quantiser(model.backbone.embed(AUDIO, AFTER_TRAINING).quantiser_input, None, 1.0)
    assert_near(model.target_projection(quantised.vectors[0]), EXPECTED["targets"])


@torch.no_grad()
def test_the_recogniser_has_fairseq2s_scores_blank_and_text():
    model = load_recogniser(open_model(FILES / "ctc.pt"), FILES)
    features = model.backbone.extract_features(AUDIO)[0]
    assert_near(model.ctc(features[0]), EXPECTED["log_probabilities"])
    assert model.vocabulary.decode(tokens_of(*model.ctc.greedy_search(features))) == EXPECTED["text"]
    tokens = EXPECTED["tokens"]
    assert model.vocabulary.decode(tokens.tolist()) == "do ré 日"
    assert_near(model.ctc.loss(features, tokens[None], [features.size(1)], [len(tokens)]), EXPECTED["loss"])


def test_a_bare_file_is_read_and_what_is_missing_is_named(tmp_path):
    weights = stored(FILES / "ctc.pt")["model"]
    torch.save({f"module.{name}": weight.bfloat16() for name, weight in weights.items()}, tmp_path / "a.pt")
    with pytest.raises(UserError, match=r"18 tokens.*omniASR_tokenizer\.model"):
        open_model(tmp_path / "a.pt")
    assert "ctc.output.bias" not in open_model(tmp_path / "a.pt", backbone_only=True)["model"]
    shutil.copy(FILES / "omniASR_tokenizer.model", tmp_path / "omniASR_tokenizer_written_v2.model")
    assert "ctc.output.bias" in open_model(tmp_path / "a.pt")["model"]
    torch.save(
        {name: w for name, w in weights.items() if "encoder.layer_norm" not in name}, tmp_path / "a.pt"
    )
    with pytest.raises(UserError, match="only Omnilingual's"):
        open_model(tmp_path / "a.pt")
