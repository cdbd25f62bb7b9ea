"""--frame-rate 25."""

import numpy as np
import pytest
import torch
from kit import (
    CONFORMER,
    OBJECTIVES,
    START,
    SUCCESSORS,
    assert_near,
    make_batch,
    make_objective,
    make_stepper,
    syllables,
    write_audio,
)

import earful
from earful.audio.reading import Clip
from earful.batch import Examples
from earful.decoding.transcriber import SearchConfig, Transcriber
from earful.inference import Inference, InferenceConfig
from earful.interop.sources import open_model
from earful.objectives.recognition.ctc import CtcHead
from earful.progress import AFTER_TRAINING
from earful.text.vocabulary import Vocabulary

BACKBONES = [{}, {"frontend": "fbank", "encoder": "zipformer"}, CONFORMER]
LETTERS = Vocabulary.of_characters(["DO RE MI"])


@pytest.mark.parametrize("objective", OBJECTIVES + SUCCESSORS)
def test_every_objective_trains_on_any_length(objective):
    backbones = BACKBONES if objective in OBJECTIVES else [{}, {"frontend": "fbank"}]
    for backbone in backbones:
        stepper = make_stepper(frame_rate=25, objective=objective, **backbone)
        for samples in (1600, 6480, 6800):
            batch = make_batch(stepper.objective, samples=samples)
            assert stepper.update([batch], batch.targets.count, START, 1).applied


@pytest.mark.parametrize("model", BACKBONES)
def test_padding_changes_nothing(model):
    backbone = make_objective(frame_rate=25, **model).backbone.eval()
    audio, lengths = torch.randn(3, 9000), torch.tensor([9000, 5520, 5700])
    features, frames = backbone.extract_features(audio, lengths)
    assert frames.tolist() == [13, 8, 8] and backbone.frame_rate == 25
    for row in (1, 2):
        alone, _ = backbone.extract_features(audio[row : row + 1, : lengths[row]])
        assert_near(features[row, : frames[row]], alone[0])


def test_a_masked_frame_is_hidden_from_the_filter_banks_convolutions():
    backbone = make_objective(frame_rate=25, frontend="fbank").backbone.eval()
    mask = torch.arange(12)[None] == 5
    audio = torch.randn(1, 8080)
    changed = audio.clone()
    changed[:, 5 * 640 + 80 : 6 * 640] += 1
    frames = [backbone.embed(each, AFTER_TRAINING, time_mask=mask).raw for each in (audio, changed)]
    unmasked = backbone.embed(changed, AFTER_TRAINING).raw
    assert (frames[0] - frames[1]).norm() < 0.2 * (frames[0] - unmasked).norm()


@pytest.mark.parametrize("objective", ["hubert", "bestrq", "data2vec2"])
def test_masks_keep_their_seconds(objective):
    def seconds_per_span(rate):
        length = 6 if objective == "bestrq" else 5
        masks = {"mask_length": length, "mask_prob": 0.1, "mask_prob_adjust": 0}
        model = make_objective(frame_rate=rate, objective=objective, **masks)
        examples, rng = Examples(1, 160_080, [np.zeros(500)]), np.random.default_rng(0)
        masks = torch.cat([model.draw_targets(examples, rng).tensors["time_mask"] for _ in range(100)])
        return float(masks.sum() / (masks.int().diff(dim=1) == 1).sum() / rate)

    assert seconds_per_span(25) == pytest.approx(seconds_per_span(50), rel=0.12)


def test_labels_follow_the_rate():
    drawn = make_objective(frame_rate=25).draw_targets(
        Examples(1, 3280, [np.arange(10)]), np.random.default_rng(0)
    )
    assert drawn.tensors["labels"].tolist() == [[0, 2, 4, 6, 8]]


def test_a_ctc_head_emits_two_frames_for_each_in_their_order():
    head = CtcHead(2, 3, upsampling=2)
    # The first channel spells token 1 and then the blank, and the second the blank and then token 2.
    weight = torch.tensor([[0.0, 9], [9, 0], [9, 0], [0, 0], [0, 0], [0, 9]])
    head.load_state_dict({"output.weight": weight, "output.bias": torch.zeros(6)})
    (emissions,) = head.greedy_search([torch.eye(2)])
    assert [(emission.token, emission.frame) for emission in emissions] == [(1, 0), (2, 3)]
    assert head.loss(torch.eye(2)[None], torch.tensor([[1, 2, 1]]), [2], [3]).isfinite()


def test_long_audio_keeps_its_times(save, tmp_path):
    path = save(LETTERS, objective="recognition", frame_rate=25)
    clip = Clip(str(write_audio(tmp_path / "talk.wav", syllables(9))), 9 * 16_000)
    inference = Inference(earful.load(path).backbone, InferenceConfig(), torch.device("cpu"), 2.5, layer=1)
    assert (len(next(inference.features([clip]))), inference.frame_rate) == (224, 25)
    transcriber = Transcriber(open_model(path), path, SearchConfig(), InferenceConfig())
    assert (len(next(transcriber.log_probabilities([clip]))), transcriber.frame_rate) == (448, 50)


def test_what_cannot_have_that_rate_is_refused(cli, save, train, finetune, tmp_path):
    assert "3200" in train(frame_rate=25, min_keep_size=1600, fails=True).err
    assert "--frame-rate 25" in cli("export", save(frame_rate=25), tmp_path / "hf", fails=True).err
    assert "--output-adapter-convs" in finetune(frame_rate=25, output_adapter_dim=8, fails=True).err
    assert "50, 25" in finetune(frame_rate=30, fails=True).err


@pytest.mark.slow
def test_a_model_teaches_is_probed_fine_tuned_and_exported(cli, train, finetune, corpus, exp, tmp_path):
    train(frame_rate=25, frontend="kaldi", optimizer="muon", max_updates=2)
    data = ("--manifest-dir", corpus / "manifests")
    cli(
        "label",
        *data,
        "--checkpoint",
        exp / "last.pt",
        "--label-dir",
        tmp_path / "labels",
        "--num-clusters",
        5,
    )
    assert '"label_rate": 25' in (tmp_path / "labels/info.json").read_text()
    train(tmp_path / "second", frame_rate=25, label_dir=tmp_path / "labels", max_updates=1)
    cli("probe", exp, "--cuts", corpus / "manifests/audio_cuts_train.jsonl.gz", "--probe-duration", 30)
    finetune(tmp_path / "ctc", pretrained_dir=exp / "last.pt", frontend="kaldi", max_updates=1)
    assert "off by" in cli("export", tmp_path / "ctc", tmp_path / "model.onnx").out
