"""Training a part of a model: kept and frozen layers, LoRA and adapters."""

import shutil

import pytest
import torch
from kit import (
    FIRST_PASS,
    assert_near,
    assert_same_weights,
    finetune_flags,
    melody,
    metrics,
    settings,
    stored,
)
from processes import finish, start

import earful
from earful.config.model import ModelSettings
from earful.layers.linear import merge_lora
from earful.models.adaptation import AdaptationConfig
from earful.models.transformer.encoder import TransformerLayer
from earful.text.vocabulary import Vocabulary

AUDIO = torch.tensor(melody(0.5), dtype=torch.float32)[None]
SHORT = {"accum_grad": 1, "freeze_finetune_updates": 0, "lr": 1e-2, "max_updates": 2, "max_keep_size": 50_000}
CONVS = {"output_adapter_dim": 8, "output_adapter_convs": 2}


@pytest.fixture
def source(save):
    return save(preset="tiny", encoder_layers=3, layer_norm_first=True)


def test_merging_lora_gives_a_plain_model_that_computes_the_same():
    model = ModelSettings.from_values(settings())
    adapted = model.build(adaptation=AdaptationConfig(lora_rank=2)).eval()
    before = adapted.backbone.extract_features(AUDIO)[0]
    for name, parameter in adapted.backbone.named_parameters():
        assert parameter.requires_grad == ("lora" in name)
        if name.endswith("lora_b"):
            torch.nn.init.normal_(parameter)
    plain = model.build().eval()
    plain.load_state_dict(merge_lora(adapted.state_dict()))
    after = adapted.backbone.extract_features(AUDIO)[0]
    assert (after - before).norm() > 0.1 * before.norm()
    assert_near(plain.backbone.extract_features(AUDIO)[0], after)


def test_the_conv_adapter_ignores_padding():
    model = ModelSettings.from_values(settings(objective="recognition", **CONVS))
    backbone = model.build(Vocabulary.of_characters(["ab"])).backbone.eval()
    padded = torch.cat([AUDIO, torch.zeros(1, 3000)], 1)
    features, (frames,) = backbone.extract_features(padded, torch.tensor([AUDIO.size(1)]))
    assert_near(features[:, :frames], backbone.extract_features(AUDIO)[0])
    assert (backbone.frame_rate, features.size(2)) == (50, 8)


def test_frozen_layers_have_no_dropout_or_layerdrop():
    model = ModelSettings.from_values(settings(dropout=0.5, attention_dropout=0.5, encoder_layerdrop=0.9))
    encoder = model.build(adaptation=AdaptationConfig(freeze_layers=1)).backbone.encoder
    x = torch.randn(1, 20, 32)
    expected = encoder.eval()(x, None, FIRST_PASS, layer=1)
    assert torch.equal(encoder.train()(x, None, FIRST_PASS, layer=1), expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "trained"),
    [
        ({"freeze_layers": 2}, "layers.2."),
        ({"lora_rank": 2, "freeze_layers": 1}, "lora_"),
        ({"adapters_only": True, "adapter_dim": 4}, ".adapter."),
        ({"keep_layers": 2, "freeze_layers": 2, **CONVS}, "backbone.adapter."),
    ],
)
def test_only_the_chosen_part_trains_and_is_saved_and_resumes_exactly(
    finetune, source, exp, tmp_path, flags, trained
):
    flags = SHORT | flags | {"pretrained_dir": source, "mask_prob": 0.3, "average_period": 1}
    finetune(tmp_path / "whole", **flags | {"max_updates": 4})
    finetune(**flags)
    finetune(**flags | {"max_updates": 4})
    assert_same_weights(exp / "last.pt", tmp_path / "whole/last.pt")

    checkpoint = stored(exp / "last.pt")
    for part in ("model", "optimizer", "model_avg"):
        assert all(trained in name or name.startswith("ctc.") for name in checkpoint[part])
        assert any(trained in name for name in checkpoint[part])
    before, after = earful.load(source), earful.load(exp)
    assert not any("lora" in name for name in after.state_dict())
    assert after.num_layers == flags.get("keep_layers", 3)
    for layer, (old, new) in enumerate(
        zip(before.extract_layers(AUDIO)[0], after.extract_layers(AUDIO)[0], strict=False)
    ):
        assert torch.equal(old, new) == (layer < flags.get("freeze_layers", 0))


@pytest.mark.slow
def test_a_teacher_shares_the_frozen_weights_and_a_new_head_warms_up_alone(train, source, exp, tmp_path):
    flags = {
        "objective": "dinosr",
        "init_from": source,
        "encoder_layers": 3,
        "lora_rank": 2,
        "max_sample_size": 32_080,
    }
    flags |= {"freeze_finetune_updates": 2, "lr": 1e-2}
    train(tmp_path / "whole", **flags, max_updates=4)
    train(**flags, max_updates=2)
    weights = stored(exp / "last.pt")["model"]
    assert all("lora_" in name for name in weights if name.startswith(("backbone.", "teacher.")))
    assert not any(weight.any() for name, weight in weights.items() if name.endswith("lora_b"))
    train(**flags, max_updates=4)
    assert_same_weights(exp / "last.pt", tmp_path / "whole/last.pt")
    assert not torch.equal(earful.load(exp / "last.pt")(AUDIO)[0], earful.load(source)(AUDIO)[0])


@pytest.mark.slow
def test_frozen_layers_run_once_for_each_cut_and_give_the_same_losses(
    finetune, source, exp, tmp_path, monkeypatch
):
    def counting(layer, x, *arguments):
        if not layer.qkv.weight.requires_grad:
            rows.append(len(x))
        return forward(layer, x, *arguments)

    rows, forward = [], TransformerLayer.forward
    monkeypatch.setattr(TransformerLayer, "forward", counting)
    flags = SHORT | {
        "pretrained_dir": source,
        "freeze_layers": 1,
        "mask_prob": 0.3,
        "max_updates": 12,
        "lr": 1e-3,
    }
    finetune(**flags)
    assert metrics(exp, "train")[-1]["epoch"] > 1 and sum(rows) == len(list(exp.glob("frozen-*/*.npy")))
    monkeypatch.setattr("earful.tasks.frozen_outputs._MOST_BYTES", 0)
    assert "run in every epoch" in finetune(tmp_path / "plain", **flags).out
    stored_losses, losses = (
        [line["loss"] for line in metrics(run, "train")] for run in (exp, tmp_path / "plain")
    )
    assert stored_losses == pytest.approx(losses, rel=5e-3)


@pytest.mark.slow
def test_a_checkpoint_needs_its_frozen_weights_unless_it_is_averaged(cli, finetune, source, exp, tmp_path):
    finetune(
        pretrained_dir=source,
        lora_rank=2,
        **SHORT | {"max_updates": None, "num_epochs": 1, "average_period": 1},
    )
    shutil.copy(exp / "last.pt", tmp_path / "alone.pt")
    with pytest.raises(earful.UserError, match=next(exp.glob("frozen-*.pt")).name):
        earful.load(tmp_path / "alone.pt")
    expected = earful.load(exp)(AUDIO)[0]
    cli("average", exp / "last.pt", "--out", tmp_path / "joined.pt")
    cli("average", "--exp-dir", exp, "--epoch", 1, "--out", tmp_path / "running.pt")
    shutil.rmtree(exp)
    assert_near(earful.load(tmp_path / "joined.pt")(AUDIO)[0], expected)
    assert stored(tmp_path / "running.pt")["model"].keys() == stored(tmp_path / "joined.pt")["model"].keys()


@pytest.mark.slow
def test_two_ranks_give_the_run_of_one(cli, corpus, source, exp, tmp_path):
    flags = SHORT | {"pretrained_dir": source, "lora_rank": 2, "freeze_layers": 1, "max_updates": 6}
    flags |= {"freeze_finetune_updates": 2, "mask_prob": 0.3, "encoder_layerdrop": 0.3, "max_duration": 7}
    cli(*finetune_flags(corpus, tmp_path / "one", **flags | {"accum_grad": 2}))
    finish(start(finetune_flags(corpus, exp, **flags | {"world_size": 2})))
    for name, weight in stored(tmp_path / "one/last.pt")["model"].items():
        assert_near(stored(exp / "last.pt")["model"][name], weight, name, relative=1e-3)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"keep_layers": 3}, "drops nothing"),
        ({"freeze_layers": 4}, "too many"),
        ({"freeze_layers": 3, "lora_rank": 2}, "too many"),
        ({"adapters_only": True}, "--adapter-dim 16 adds"),
        ({"lora_rank": 32}, "not below the model's width"),
        ({"lora_rank": 2, "feature_grad_mult": 0.5}, "--feature-grad-mult has no effect"),
        ({"lora_rank": 2, "pretrained_dir": None}, "--lora-rank has no effect"),
    ],
)
def test_what_cannot_be_done_is_refused(finetune, source, flags, message):
    assert message in finetune(fails=True, **{"pretrained_dir": source} | flags).err
