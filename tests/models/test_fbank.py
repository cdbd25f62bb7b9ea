"""The filter-bank front end: its frames are the labels' frames, and masks hide what they should."""

import pytest
import torch
from kit import FIRST_PASS, make_objective, melody


@pytest.fixture
def backbone():
    return make_objective(frontend="fbank").backbone.eval()


def test_frames_are_those_of_the_waveform_convolutions(backbone):
    conv = make_objective().backbone.frontend
    for samples in range(400, 1400, 79):
        assert backbone.embed(torch.randn(1, samples), FIRST_PASS).raw.size(1) == conv.count_frames(samples)
    audio = torch.randn(1, 16_000)
    click = audio.index_add(1, torch.tensor([20 * 320 + 100]), torch.tensor([[50.0]]))
    changed = (backbone.embed(audio, FIRST_PASS).raw != backbone.embed(click, FIRST_PASS).raw).any(-1)[0]
    assert changed.nonzero().flatten().tolist() == list(range(15, 26))


def test_no_feature_depends_on_audio_that_only_masked_frames_cover(backbone):
    mask = torch.zeros(1, 49, dtype=torch.bool)
    mask[:, 20:25] = True
    audio = torch.randn(1, 16_000)
    other = audio.clone()
    other[:, 19 * 320 + 400 : 25 * 320] *= 10
    first, second = (backbone.embed(x, FIRST_PASS, time_mask=mask) for x in (audio, other))
    assert first.raw.equal(second.raw)
    assert (first.quantiser_input - second.quantiser_input)[:, 20:25].abs().min() > 0.1


def test_a_tone_lands_in_its_mel_band():
    log_mel = make_objective(frontend="fbank", num_mel_bins=80).backbone.frontend.log_mel
    low, tone, high = (torch.tensor(1 + hertz / 700).log() for hertz in (20, 1000, 7600))
    band = log_mel(torch.sin(2 * torch.pi * 1000 * torch.arange(1600) / 16_000)[None]).argmax(-1)
    assert (band == round(float(81 * (tone - low) / (high - low))) - 1).all()


def test_without_regularisers_the_untrained_features_follow_the_audio():
    backbone = make_objective(frontend="fbank", encoder="zipformer", regularisers=False).backbone.eval()
    features, _ = backbone.extract_features(torch.tensor(melody(2), dtype=torch.float32)[None])
    assert features.std(1).mean() > 0.2 * features.square().mean().sqrt()
