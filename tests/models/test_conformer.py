"""The Conformer, Kaldi's filter banks and 25 Hz. tests/interop compares them with transformers."""

import numpy as np
import pytest
import torch
from kit import (
    CONFORMER,
    START,
    W2V_BERT,
    WAV2VEC2_CONFORMER,
    assert_near,
    make_batch,
    make_objective,
    make_stepper,
    pretrain_flags,
    syllables,
    write_audio,
)
from torchaudio.compliance import kaldi

import earful
from earful.audio.inspection import clips_of
from earful.config.model import load_backbone
from earful.data.cuts import read_cuts
from earful.data.manifest import find_manifests
from earful.evaluation.measures import layers_of_cuts
from earful.evaluation.sample import Sample
from earful.inference import Inference, InferenceConfig
from earful.interop.sources import open_model
from earful.progress import AFTER_TRAINING
from earful.text.vocabulary import Vocabulary

CPU = torch.device("cpu")
RECOGNISER = {"objective": "recognition", "vocabulary": Vocabulary.of_characters(["DO RE MI"])}
AT_25_HZ = W2V_BERT | RECOGNISER | {"output_adapter_dim": 16}


@pytest.mark.parametrize("samples", [8080, 8240])
def test_the_filter_banks_are_kaldis(samples):
    audio = torch.from_numpy(syllables(1)[None, :samples]).float()
    mel = kaldi.fbank(audio * 2**15, num_mel_bins=80)
    expected = ((mel - mel.mean(0)) / mel.std(0))[: len(mel) // 2 * 2].reshape(1, -1, 160)
    frontend = make_objective(**CONFORMER, num_mel_bins=80).backbone.frontend
    assert_near(frontend(audio, None, AFTER_TRAINING).features, expected)
    assert frontend.count_frames(samples) == expected.size(1)


@pytest.mark.parametrize(
    ("model", "counts"),
    [(CONFORMER, [27, 1, 15, 16, 0, 0]), (W2V_BERT, [27, 1, 15, 16, 0, 0]), (AT_25_HZ, [14, 1, 8, 8, 0, 0])],
)
def test_padding_changes_nothing(save, model, counts):
    loaded = earful.load(save(**model))
    lengths = [9000, 560, 5321, 5520, 559, 0]
    audio = torch.randn(6, 9000)
    features, frames = loaded(audio, lengths)
    assert frames.tolist() == counts and features.isfinite().all()
    assert loaded.frame_rate == (25 if model is AT_25_HZ else 50)
    assert loaded(audio, lengths, layer=2)[1][0] == 27
    for row in range(4):
        assert_near(features[row, : frames[row]], loaded(audio[row : row + 1, : lengths[row]])[0][0])
        assert not features[row, frames[row] :].any()


def test_rotary_attention_depends_on_distances_alone(save):
    encoder = load_backbone(open_model(save(**CONFORMER))).encoder
    attention = encoder.layers[0].attention
    x = 5 * torch.randn(1, 20, 32)
    places = torch.arange(20)[None]
    here, moved, stretched = (
        attention(x, None, encoder.positions(p)) for p in (places, places + 90, 2 * places)
    )
    assert_near(moved, here)
    assert (stretched - here).norm() > 0.01 * here.norm()


def test_training_leaves_a_batch_norms_statistics_alone():
    stepper = make_stepper(**WAV2VEC2_CONFORMER)
    batch = make_batch(stepper.objective)
    stepper.update([batch], batch.targets.count, START, 1)
    norm = stepper.objective.backbone.encoder.layers[0].convolution.depthwise_norm
    assert not norm.running_mean.any() and norm.running_var.eq(1).all() and norm.weight.ne(1).any()


@pytest.mark.parametrize("objective", ["hubert", "wav2vec2", "bestrq", "data2vec2", "dinosr"])
def test_the_shortest_crop_has_enough_frames(objective):
    stepper = make_stepper(**CONFORMER, objective=objective)
    batch = make_batch(stepper.objective, samples=1360)
    assert 0 < stepper.update([batch], batch.targets.count, START, 1).gradient_norm < np.inf


@pytest.mark.parametrize("model", [W2V_BERT, AT_25_HZ])
@pytest.mark.parametrize("pauses", [False, True])
def test_chunks_of_long_audio_keep_every_frame_in_its_place(save, tmp_path, model, pauses):
    """Each chunk is standardised alone, so the frames are only near those of the whole clip."""
    rng = np.random.default_rng(0)
    audio = 0.1 * rng.standard_normal(150_160)
    if pauses:
        audio[np.arange(len(audio)) % 21_000 < 5000] *= 0.01
    backbone = load_backbone(open_model(save(**model)))
    with clips_of([str(write_audio(tmp_path / "long.wav", audio))]) as clips:
        whole, chunked = (
            next(Inference(backbone, InferenceConfig(), CPU, seconds).features(clips))
            for seconds in (20, 3.1)
        )
    assert len(chunked) == len(whole) == backbone.count_frames(len(audio))
    nearest = torch.cdist(chunked, whole).argmin(1)
    assert (nearest == torch.arange(len(whole))).float().mean() > 0.7


def test_words_are_timed_in_seconds_at_25_hz(cli, save, tmp_path):
    audio = write_audio(tmp_path / "talk.wav", syllables(8))
    lines = cli("transcribe", save(**AT_25_HZ), audio, "--format", "ctm").out.splitlines()
    times = np.array([line.split()[2:4] for line in lines], float)
    assert 7 < times[-1].sum() <= 8
    np.testing.assert_allclose(times * 25, (times * 25).round(), atol=1e-6)


def test_extract_states_the_rate(cli, save, tmp_path):
    audio = write_audio(tmp_path / "talk.wav", syllables(2))
    for rate, layer in ((25, []), (50, ["--layer", 2])):
        flags = ("--checkpoint", save(**AT_25_HZ), "--out-dir", tmp_path / "out", *layer)
        assert f"at {rate} Hz" in cli("extract", audio, *flags).out
        assert len(np.load(tmp_path / "out/talk.npy")) == {25: 50, 50: 99}[rate]


def test_a_probe_gets_the_frames_that_its_sample_counts(save, corpus):
    sample = Sample.of(read_cuts(find_manifests(corpus / "manifests")), {}, 40)
    backbone = load_backbone(open_model(save(**AT_25_HZ)))
    assert (backbone.frontend.count_frames(sample.samples) < sample.frames).any()
    layers = layers_of_cuts(backbone, sample, InferenceConfig(), CPU)
    assert [len(first) for first, _ in layers] == sample.frames.tolist()


@pytest.mark.parametrize(
    "flags",
    [
        {"depthwise_kernel": 8},
        {"encoder_embed_dim": 30},
        {"max_left_offset": 5},
        {"feature_grad_mult": 0.5},
        {"feature_penalty": 1},
    ],
)
def test_impossible_and_idle_flags_are_refused(cli, corpus, exp, flags):
    error = cli(*pretrain_flags(corpus, exp, **CONFORMER | flags), fails=True).err
    assert next(iter(flags)).replace("_", "-") in error


def test_a_weighted_sum_leaves_no_trainable_parameter_unused(save):
    blend = earful.WeightedSum(earful.load(save(**AT_25_HZ)))
    features, frames = blend(torch.randn(1, 9000))
    features.square().sum().backward()
    assert frames.item() == 27
    assert all(weight.grad is not None for weight in blend.parameters() if weight.requires_grad)
