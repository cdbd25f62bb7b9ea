"""Hidden states, losses and every gradient, against fairseq, transformers and torchaudio."""

import re

import pytest
import torch
import torchaudio
from kit import (
    CLUSTERS,
    FIRST_PASS,
    MICRO,
    NO_DROPOUT,
    assert_near,
    gradients,
    make_batch,
    make_objective,
    masked_batch,
)
from safetensors.torch import load_file

from earful.config.model import ModelSettings
from earful.interop import hf_names
from earful.interop.fairseq import read_fairseq
from earful.interop.foreign import to_our_names
from earful.interop.pickles import read_pickle
from earful.interop.sources import open_model
from earful.objectives import wav2vec2 as wav2vec2_module

VARIANTS = {
    "post-norm": {"extractor_mode": "default", "layer_norm_first": False, "conv_bias": False},
    "pre-norm": {"extractor_mode": "layer_norm", "layer_norm_first": True, "conv_bias": True},
}


def translate(tensors, objective, names):
    ours, unknown = to_our_names(tensors, names)
    assert not unknown
    return {name: tensor.reshape(objective.get_parameter(name).shape) for name, tensor in ours.items()}


def peer_weights(tensors, objective):
    """torchaudio's names are nearly those of transformers."""
    prefixes = r"^wav2vec2\.(encoder\.(?=feature_projection))?|transformer\."
    names = [
        *hf_names.FAMILIES["wav2vec2"].names,
        *hf_names.HEADS,
        ("mask_generator.mask_embedding", "backbone.mask_vector"),
        ("logit_generator.label_embeddings", "head.embeddings"),
        ("logit_generator.final_proj", "head.projection"),
    ]
    return translate({re.sub(prefixes, "", name): t for name, t in tensors.items()}, objective, names)


def fairseq_case(shared, name):
    """The imported model, the case, and the case's gradients under our names."""
    path = shared / f"reference/fairseq-{name}.pt"
    checkpoint, case = open_model(path), load_file(path.with_suffix(".safetensors"))
    objective = ModelSettings.from_values(
        checkpoint["settings"] | {"conv_grad_scale": 1, "feature_grad_mult": 0.1} | NO_DROPOUT
    ).build()
    objective.load_state_dict(checkpoint["model"])
    grads = {name.removeprefix("grad."): tensor for name, tensor in case.items() if name.startswith("grad.")}
    return objective, case, translate(grads, objective, read_fairseq(read_pickle(path), path, False).names)


def assert_gradients(objective, theirs):
    ours = gradients(objective)
    assert ours.keys() == theirs.keys() == dict(objective.named_parameters()).keys()
    for name in ours:
        assert_near(ours[name], theirs[name], name)


def test_fairseq_wav2vec2(shared, monkeypatch):
    objective, case, expected = fairseq_case(shared, "wav2vec2")
    assert_near(objective.eval().backbone.extract_features(case["waveform"])[0], case["hidden"])
    monkeypatch.setattr(wav2vec2_module, "gumbel_noise", lambda like: case["gumbel_noise"])
    loss = objective.train()(
        masked_batch(case["waveform"], case["mask"], negatives=case["negatives"]), FIRST_PASS
    )
    assert_near(loss.total, case["loss"].squeeze())
    for part in ("loss_contrastive", "loss_diversity", "loss_feature_penalty"):
        assert_near(loss.statistics[part][0], case[part].squeeze(), part)
    loss.total.backward()
    assert_gradients(objective, expected)


def test_fairseq_hubert(shared):
    objective, case, expected = fairseq_case(shared, "hubert")
    backbone = objective.eval().backbone
    assert_near(backbone.extract_features(case["waveform"])[0], case["hidden"])
    assert_near(backbone.extract_features(case["waveform"], layer=1)[0], case["hidden_layer_1"])
    loss = objective.train()(masked_batch(case["waveform"], case["mask"], labels=case["targets"]), FIRST_PASS)
    assert_near(loss.total, case["loss"].squeeze())
    loss.total.backward()
    assert_gradients(objective, expected)


def adopt(objective, peer):
    """Norms and biases start at 1 and 0, which would hide a mix-up among them."""
    with torch.no_grad():
        for parameter in peer.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    objective.load_state_dict(peer_weights(peer.state_dict(), objective))


@pytest.mark.parametrize("variant", VARIANTS.values(), ids=VARIANTS)
def test_transformers_wav2vec2(variant, monkeypatch):
    from transformers import Wav2Vec2Config, Wav2Vec2ForPreTraining

    objective = make_objective(
        objective="wav2vec2", conv_grad_scale=1, feature_grad_mult=1, feature_penalty=0, **variant
    )
    config = Wav2Vec2Config(
        **dict.fromkeys(["hidden_dropout", "attention_dropout", "activation_dropout", "layerdrop"], 0.0),
        conv_dim=[16] * 7,
        conv_bias=variant["conv_bias"],
        feat_extract_norm="layer" if variant["layer_norm_first"] else "group",
        do_stable_layer_norm=variant["layer_norm_first"],
        num_hidden_layers=2,
        hidden_size=32,
        intermediate_size=64,
        num_attention_heads=2,
        num_conv_pos_embeddings=8,
        num_conv_pos_embedding_groups=2,
        num_codevectors_per_group=8,
        codevector_dim=16,
        proj_codevector_dim=16,
        num_negatives=10,
    )
    peer = Wav2Vec2ForPreTraining(config).train()
    adopt(objective, peer)
    batch = make_batch(objective)
    mask, masked, negatives = (batch.targets.tensors[name] for name in ("time_mask", "masked", "negatives"))
    rows, frames = mask.shape
    noise = wav2vec2_module.gumbel_noise(torch.empty(rows, frames, 2, 8))

    def gumbel_softmax(logits, tau, hard):
        soft = ((logits + noise.flatten(0, 2)) / tau).softmax(-1)
        return torch.nn.functional.one_hot(soft.argmax(-1), 8) + (soft - soft.detach())

    monkeypatch.setattr(torch.nn.functional, "gumbel_softmax", gumbel_softmax)
    monkeypatch.setattr(wav2vec2_module, "gumbel_noise", lambda like: noise[mask].view_as(like))
    flat_negatives = torch.zeros(rows, frames, 10, dtype=torch.long)
    flat_negatives[mask] = torch.cat([masked[row][negatives[row]] + row * frames for row in range(rows)])
    expected = peer(batch.waveforms, mask_time_indices=mask, sampled_negative_indices=flat_negatives).loss
    loss = objective(batch, FIRST_PASS).total
    assert_near(loss, expected)
    (loss + expected).backward()
    assert_gradients(objective, peer_weights(gradients(peer), objective))
    hidden = peer.eval().wav2vec2(batch.waveforms).last_hidden_state
    assert_near(objective.eval().backbone.extract_features(batch.waveforms)[0], hidden)


@pytest.mark.parametrize("variant", VARIANTS.values(), ids=VARIANTS)
def test_torchaudio_hubert(variant, monkeypatch):
    objective = make_objective(conv_grad_scale=1, feature_grad_mult=0.1, pred_nomask_weight=0.5, **variant)
    spans = {"prob": 0.0, "selection": "static", "other": 0.0, "length": 10, "min_space": 1}
    dropouts = ["projection_dropout", "attention_dropout", "ff_interm_dropout", "dropout", "layer_drop"]
    peer = torchaudio.models.hubert_pretrain_model(
        **{f"encoder_{name}": 0.0 for name in dropouts},
        **{f"mask{part}_{name}": value for part in ("", "_channel") for name, value in spans.items()},
        no_mask_overlap=False,
        no_mask_channel_overlap=False,
        extractor_mode="layer_norm" if variant["layer_norm_first"] else "group_norm",
        extractor_conv_layer_config=list(MICRO["conv"]["conv_feature_layers"]),
        extractor_conv_bias=variant["conv_bias"],
        encoder_layer_norm_first=variant["layer_norm_first"],
        encoder_embed_dim=32,
        encoder_pos_conv_kernel=8,
        encoder_pos_conv_groups=2,
        encoder_num_layers=2,
        encoder_num_heads=2,
        encoder_ff_interm_features=64,
        skip_masked=False,
        skip_nomask=False,
        num_classes=CLUSTERS,
        final_dim=16,
        feature_grad_mult=0.1,
    )
    adopt(objective, peer)
    batch = make_batch(objective)
    mask, labels = batch.targets.tensors["time_mask"], batch.targets.tensors["labels"]
    masker = peer.mask_generator
    monkeypatch.setattr(
        masker, "forward", lambda x, _: (x.where(~mask[..., None], masker.mask_embedding), mask)
    )
    masked, unmasked, penalty = peer(batch.waveforms, labels)
    entropies = [-logits.log_softmax(-1)[:, 0].sum() for logits in (masked, unmasked)]
    expected = entropies[0] + 0.5 * entropies[1] + 10 * len(masked) * penalty
    loss = objective(batch, FIRST_PASS).total
    assert_near(loss, expected)
    (loss + expected).backward()
    assert_gradients(objective, peer_weights(gradients(peer), objective))
    backbone, peer = objective.eval().backbone, peer.eval().wav2vec2
    assert_near(backbone.extract_features(batch.waveforms)[0], peer(batch.waveforms)[0])
    assert_near(
        backbone.extract_features(batch.waveforms, layer=2)[0], peer.extract_features(batch.waveforms)[0][1]
    )
