"""Every front end with every encoder and every objective."""

from functools import partial
from itertools import product

import pytest
import torch
from kit import (
    CONFORMER,
    OBJECTIVES,
    START,
    SUCCESSORS,
    W2V_BERT,
    WAV2VEC2_CONFORMER,
    assert_near,
    assert_same_weights,
    gradients,
    make_batch,
    make_objective,
    make_stepper,
)

import earful
from earful.progress import Progress

BACKBONES = [
    {"frontend": f, "encoder": e} for f, e in product(["conv", "fbank"], ["transformer", "zipformer"])
]
MODELS = [backbone | {"objective": objective} for backbone, objective in product(BACKBONES, OBJECTIVES)]
LATER = [backbone | {"objective": objective} for backbone, objective in product(BACKBONES, SUCCESSORS)]
CONFORMERS = [CONFORMER | {"objective": objective} for objective in ("wav2vec2", "data2vec2", "dinosr")]
BIASED = [
    {"position_bias": "gated", "layer_norm_first": True},
    {"position_bias": "alibi", "conv_pos_stack": 2},
]
PRE_NORM = {"extractor_mode": "layer_norm", "layer_norm_first": True, "do_normalize": True}


def each(models):
    return pytest.mark.parametrize("model", models, ids=lambda model: "-".join(map(str, model.values())))


@each(
    [
        *MODELS,
        {"optimizer": "scaled-adam"},
        {"optimizer": "muon"},
        {"encoder": "zipformer", "optimizer": "adamw", "scheduler": "eden"},
    ]
)
@pytest.mark.slow
def test_trains_resumes_exactly_and_loads(train, exp, tmp_path, model):
    flags = {"max_duration": 3, "average_period": 2, **model}
    train(tmp_path / "whole", max_updates=13, **flags)
    for updates in (6, 13):
        train(max_updates=updates, **flags)
    assert_same_weights(exp / "last.pt", tmp_path / "whole/last.pt")
    features, frames = earful.load(exp / "last.pt").extract_features(torch.randn(1, 16_000))
    assert features.isfinite().all() and features.size(1) == frames.item() == 49


@each([*BACKBONES, PRE_NORM, *BIASED, WAV2VEC2_CONFORMER])
def test_output_is_independent_of_padding_and_batch_mates(model):
    backbone = make_objective(**model).backbone.eval()
    lengths = torch.tensor([9000, 400, 5321, 5520, 6100, 0])
    audio = torch.randn(6, 9000) + 0.3
    audio[2, 5321:] = torch.nan
    features, frames = backbone.extract_features(audio, lengths)
    assert frames.tolist() == [27, 1, 16, 17, 18, 0]
    for row in range(5):
        alone, _ = backbone.extract_features(audio[row : row + 1, : lengths[row]])
        assert_near(features[row, : frames[row]], alone[0])
        assert not features[row, frames[row] :].any()
    assert not features[5].any()


@each([*MODELS, *LATER, PRE_NORM, W2V_BERT, WAV2VEC2_CONFORMER, {"frame_rate": 25, "optimizer": "muon"}])
def test_a_step_runs_on_the_meta_device(model):
    """There, a stray CPU tensor and any read by the host both raise."""
    random = dict.fromkeys(["dropout", "attention_dropout", "dropout_input", "encoder_layerdrop"], 0.2)
    extras = {"clip_norm": 1, "conv_abs_limit": 100, "mask_channel_prob": 0.3, "pred_nomask_weight": 1}
    stepper = make_stepper("meta", **model, **random, **extras)
    (statistics,) = stepper.accumulate([make_batch(stepper.objective)], 100, START, costliest=True)
    for _ in range(12 if model.get("encoder") == "zipformer" else 1):  # Far enough for ScaledAdam to clip.
        stepper.clip_and_step(stepper.finish_gradients(), 1)
    stepper.after_update(Progress(1))
    assert all(total.is_meta for total, _ in statistics.values())
    assert len(stepper.optimizer.state) == len(stepper.parameters)


def noting_size(sizes, tensor):
    sizes.append(tensor.numel())
    return tensor


@each([*BACKBONES[:2], W2V_BERT])
def test_activation_checkpointing_changes_no_gradient(model):
    """And it keeps less. The front end is frozen, as its activations would hide the layers'."""
    results, kept = [], {}
    for recompute in (False, True):
        random = {"dropout": 0.2, "attention_dropout": 0.2, "encoder_layerdrop": 0.3}
        stepper = make_stepper(checkpoint_activations=recompute, feature_grad_mult=0, **model, **random)
        batches, sizes = [make_batch(stepper.objective, seed=seed) for seed in range(4)], []
        with torch.autograd.graph.saved_tensors_hooks(partial(noting_size, sizes), lambda x: x):
            stepper.accumulate(batches, 100, START)
        results.append(gradients(stepper.objective))
        kept[recompute] = sum(sizes)
    assert kept[True] < 0.7 * kept[False]
    torch.testing.assert_close(*results, rtol=0, atol=0)


@each([MODELS[2], MODELS[7], CONFORMER, W2V_BERT, WAV2VEC2_CONFORMER])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_gives_about_the_same_gradient(model, precision):
    norms = []
    for stepper in (make_stepper(**model), make_stepper(precision=precision, **model)):
        if stepper.loss_scale:
            stepper.loss_scale.value = 64
        batch = make_batch(stepper.objective, samples=8000)
        norms.append(stepper.update([batch], batch.targets.count, START, 1).gradient_norm)
    assert norms[1] == pytest.approx(norms[0], rel=0.15)


@each([*LATER, *CONFORMERS])
@pytest.mark.slow
def test_a_later_objective_trains_resumes_exactly_and_fine_tunes(train, finetune, exp, tmp_path, model):
    flags = {
        "max_duration": 5,
        "max_keep_size": 48_000,
        "max_sample_size": 16_080,
        "average_period": 2,
        **model,
    }
    train(tmp_path / "whole", max_updates=4, **flags)
    for updates in (2, 4):
        train(max_updates=updates, **flags)
    assert_same_weights(exp / "last.pt", tmp_path / "whole/last.pt")
    finetune(tmp_path / "tuned", pretrained_dir=exp / "last.pt", max_updates=1, max_keep_size=48_000, lr=1e-9)
    audio = torch.randn(1, 8000)
    assert_near(*(earful.load(folder)(audio)[0] for folder in (tmp_path / "tuned", exp)))
