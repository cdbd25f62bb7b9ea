"""Models from transformers, fairseq and icefall."""

import argparse
import json
import os
import re
import sys
import types

import pytest
import torch
from kit import MICRO, assert_near, metrics, stored
from safetensors.torch import load_file, save_file

import earful
from earful.config.model import load_recogniser
from earful.interop.sources import open_model

AUDIO = 0.02 * torch.randn(1, 12_000, generator=torch.Generator().manual_seed(0))
LETTERS = {"a": 0, "b": 1, "|": 2, "[UNK]": 3, "[PAD]": 4}
PRE_NORM = {"do_stable_layer_norm": True, "feat_extract_norm": "layer", "conv_bias": True}


@pytest.fixture
def peer(tmp_path):
    """Save a micro model of transformers in tmp_path/hf, and return it with its feature extractor."""
    import transformers

    def write(name="Wav2Vec2Model", **changes):
        kind = getattr(transformers, name)
        sizes = {"conv_dim": [16] * 7, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
        sizes |= {"num_attention_heads": 2, "num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2}
        heads = {"vocab_size": 5, "pad_token_id": 4, "codevector_dim": 8, "proj_codevector_dim": 12}
        model = kind(kind.config_class(**sizes | heads | changes)).eval().requires_grad_(False)
        for parameter in model.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
        extractor = transformers.Wav2Vec2FeatureExtractor()
        for part in (model, extractor):
            part.save_pretrained(tmp_path / "hf")
        (tmp_path / "hf/vocab.json").write_text(json.dumps(LETTERS))
        (tmp_path / "hf/tokenizer_config.json").write_text('{"unk_token": "[UNK]", "pad_token": "[PAD]"}')
        return model, extractor(AUDIO[0].numpy(), sampling_rate=16_000, return_tensors="pt").input_values

    return write


def rewrite(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "changed")
    (folder / "changed").replace(folder / "model.safetensors")


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("Wav2Vec2Model", {"num_conv_pos_embeddings": 7}),
        ("Wav2Vec2Model", {"conv_dim": [32] * 7}),
        ("Wav2Vec2ForPreTraining", PRE_NORM),
        ("HubertModel", PRE_NORM),
        ("HubertForCTC", {}),
    ],
)
def test_transformers_models_give_their_features(cli, peer, tmp_path, name, changes):
    model, normalised = peer(name, **changes)
    notes = cli("import", tmp_path / "hf", tmp_path / "out.pt").err
    assert ("no head" in notes) == name.endswith("Model")
    for source in ("hf", "out.pt"):
        assert_near(earful.load(tmp_path / source)(AUDIO)[0], model.base_model(normalised).last_hidden_state)


def test_a_ctc_head_comes_with_its_letters(cli, peer, tmp_path):
    model, normalised = peer("Wav2Vec2ForCTC", mask_time_prob=0)
    assert "no mask vector" in cli("import", tmp_path / "hf", tmp_path / "out.pt").err
    recogniser = load_recogniser(stored(tmp_path / "out.pt"), tmp_path)
    log_probs = recogniser.ctc(recogniser.backbone.extract_features(AUDIO)[0])
    assert_near(log_probs, model(normalised).logits.log_softmax(-1)[..., [4, 0, 1, 2, 3]])
    assert recogniser.vocabulary.decode([1, 3, 4, 2, 0, 1]) == "a ba"
    assert recogniser.vocabulary.encode(recogniser.vocabulary.rule("AB")) == [1, 2, 3]


def test_old_spellings_and_files_of_transformers(peer, tmp_path):
    model, normalised = peer()
    weights = model.state_dict()
    for number, letter in enumerate("gv"):
        name = "encoder.pos_conv_embed.conv.{}"
        weights[name.format(f"weight_{letter}")] = weights.pop(
            name.format(f"parametrizations.weight.original{number}")
        )
    (tmp_path / "hf/model.safetensors").unlink()
    torch.save(weights, tmp_path / "hf/pytorch_model.bin", _use_new_zipfile_serialization=False)
    assert_near(earful.load(tmp_path / "hf")(AUDIO)[0], model(normalised).last_hidden_state)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("encoder.layers.1.attention.k_proj.bias", None),
        ("wav2vec2.encoder.layer_norm.bias", None),
        ("project_q.bias", None),
        ("encoder.layers.0.adapter.weight", torch.ones(3)),
        ("encoder.layers.2.layer_norm.weight", torch.ones(32)),
        ("encoder.layers.2.attention.q_proj.bias", torch.ones(32)),
        ("encoder.layer_norm.bias", torch.ones(31)),
    ],
)
def test_a_weight_that_is_missing_extra_or_misshapen_is_named(cli, peer, tmp_path, name, change):
    peer("Wav2Vec2ForPreTraining")
    name = name.removeprefix("wav2vec2.")

    def edit(weights):
        kept = {key: weight for key, weight in weights.items() if not key.endswith(name)}
        return kept if change is None else kept | {f"wav2vec2.{name}": change}

    rewrite(tmp_path / "hf", edit)
    for flags in ([], ["--backbone-only", 1])[: 1 + name.startswith("encoder")]:
        assert name in cli("import", tmp_path / "hf", tmp_path / "out.pt", *flags, fails=True).err
    assert not (tmp_path / "out.pt").exists()


def test_an_unknown_head_is_dropped_only_on_request(cli, peer, tmp_path):
    peer("HubertForSequenceClassification")
    command = ("import", tmp_path / "hf", tmp_path / "out.pt")
    assert "classifier.bias" in cli(*command, fails=True).err
    assert "classifier.bias" in cli(*command, "--backbone-only", 1).err


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("UniSpeechModel", {}, "a unispeech model"),
        ("Wav2Vec2Model", {"add_adapter": True}, "add_adapter"),
        ("Wav2Vec2Model", {"hidden_act": "relu"}, "hidden_act = relu"),
        ("HubertModel", {"feat_proj_layer_norm": False}, "feat_proj_layer_norm"),
    ],
)
def test_an_unsupported_variant_is_refused_by_name(cli, peer, tmp_path, name, changes, message):
    peer(name, **changes)
    assert message in cli("import", tmp_path / "hf", tmp_path / "out.pt", fails=True).err


def test_without_the_extra_the_message_gives_the_command(cli, peer, save, tmp_path, monkeypatch):
    peer()
    for module in ("safetensors", "transformers", "onnxscript"):
        monkeypatch.setitem(sys.modules, module, None)
    assert "pip install transformers" in cli("import", tmp_path / "hf", tmp_path / "out.pt", fails=True).err
    assert "pip install transformers" in cli("export", save(), tmp_path / "out", fails=True).err
    assert "pip install onnx" in cli("export", save(), tmp_path / "out.onnx", fails=True).err


@pytest.mark.parametrize("name", ["fairseq-wav2vec2", "fairseq-hubert", "icefall-zipformer"])
def test_the_reference_checkpoints(cli, shared, tmp_path, name):
    cli("import", shared / f"reference/{name}.pt", tmp_path / "out.pt")
    case = load_file(shared / f"reference/{name}.safetensors")
    assert_near(earful.load(tmp_path / "out.pt").extract_features(case["waveform"])[0], case["hidden"])


# Read off checkpoints of fairseq and icefall. The importer's own table could not show a mistake in itself.
THEIR_NAMES = {
    r"backbone\.mask_vector": "mask_emb",
    r"backbone\.norm": "layer_norm",
    r"backbone\.projection": "post_extract_proj",
    r"backbone\.frontend\.blocks\.(\d)\.conv": r"feature_extractor.conv_layers.\1.0",
    r"backbone\.frontend\.blocks\.(\d)\.norm": r"feature_extractor.conv_layers.\1.NORM",
    r"backbone\.encoder\.norm": "encoder.layer_norm",
    r"backbone\.encoder\.position": "encoder.pos_conv.0",
    r"backbone\.encoder\.layers": "encoder.layers",
    r"backbone\.encoder\.stacks\.0": "encoder.encoders.0",
    r"backbone\.encoder\.stacks\.(\d)\.layers": r"encoder.encoders.\1.encoder.layers",
    r"backbone\.encoder\.stacks": "encoder.encoders",
    "magnitude": "weight_g",
    "direction": "weight_v",
    "attention_out": "self_attn.out_proj",
    "attention_norm": "self_attn_layer_norm",
    "expand": "fc1",
    "contract": "fc2",
    "feed_forward_norm": "final_layer_norm",
    "downsample_logits": "downsample.bias",
    r"\.scale$": ".bypass_scale",
    r"head\.embeddings": "label_embs_concat",
    r"^head(\.projection)?": "final_proj",
}


def as_they_store_it(path, conv_norm):
    weights = {}
    for name, weight in stored(path)["model"].items():
        for ours, theirs in THEIR_NAMES.items():
            name = re.sub(ours, theirs, name).replace("NORM", conv_norm)
        if ".qkv." in name:
            parts = zip("qkv", weight.chunk(3), strict=True)
            weights |= {name.replace("qkv", f"self_attn.{letter}_proj"): part for letter, part in parts}
        else:
            weights[name] = weight
    return weights


def foreign_class(monkeypatch, module, name):
    """A class that can be pickled, of a package that is gone by the time of loading."""
    kind = type(name, (), {"__module__": module, "__init__": lambda self, **state: vars(self).update(state)})
    monkeypatch.setitem(sys.modules, module, types.SimpleNamespace(**{name: kind}))
    return kind


@pytest.mark.parametrize("style", ["namespace", "omegaconf", "fine-tuned"])
def test_fairseq_files_of_other_ages_and_shapes(save, tmp_path, monkeypatch, style):
    sizes = MICRO["transformer"] | {"conv_pos": 7, "layer_norm_first": True, "extractor_mode": "layer_norm"}
    ours = save(conv_feature_layers=[(32, 400, 320)], do_normalize=True, **sizes)
    weights = as_they_store_it(ours, conv_norm="2.1")
    assert "post_extract_proj.weight" not in weights
    sizes["conv_feature_layers"] = "[(32,400,320)]"
    saved = {"args": argparse.Namespace(arch="hubert", normalize=True, **sizes), "model": weights}
    with monkeypatch.context() as patch:
        section, leaf = foreign_class(patch, "omega", "DictConfig"), foreign_class(patch, "nodes", "AnyNode")

        def node(value):
            nested = isinstance(value, dict)
            return section(_content={k: node(v) for k, v in value.items()}) if nested else leaf(_val=value)

        config = {"model": sizes | {"_name": "hubert"}, "task": {"normalize": True}}
        if style == "fine-tuned":
            config = {"model": {"_name": "hubert_ctc", "w2v_args": config}}
            weights = {f"w2v_encoder.w2v_model.{k}": w for k, w in weights.items() if "final_proj" not in k}
            weights |= {"w2v_encoder.proj.weight": torch.ones(6, 32), "w2v_encoder.proj.bias": torch.ones(6)}
            (tmp_path / "dict.ltr.txt").write_text("| 9\nE 5\n")
        if style != "namespace":
            saved = {"cfg": node(config), "model": weights}
        torch.save(saved, tmp_path / "theirs.pt", _use_new_zipfile_serialization=style != "namespace")
    assert earful.load(tmp_path / "theirs.pt")(AUDIO)[0].equal(earful.load(ours)(AUDIO)[0])
    if style == "fine-tuned":
        assert load_recogniser(open_model(tmp_path / "theirs.pt"), ours).vocabulary.encode("E") == [5, 4]


@pytest.mark.parametrize("encoder", ["transformer", "zipformer"])
def test_icefall_files_of_other_shapes(save, tmp_path, encoder):
    ours = save(encoder=encoder, hubert_head="linear", do_normalize=True)
    weights = as_they_store_it(ours, conv_norm="2")
    flags = {k: ",".join(map(str, v)) if isinstance(v, tuple) else v for k, v in MICRO[encoder].items()}
    flags |= {"conv_feature_layers": str(list(MICRO["conv"]["conv_feature_layers"])), "exp_dir": tmp_path}
    torch.save({"model": weights, **flags}, tmp_path / "theirs.pt")
    torch.testing.assert_close(open_model(tmp_path / "theirs.pt")["model"], stored(ours)["model"])
    assert earful.load(tmp_path / "theirs.pt")(AUDIO)[0].equal(earful.load(ours)(AUDIO)[0])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("zipped", [True, False])
def test_a_pickle_cannot_run_a_command(cli, tmp_path, zipped):
    class Command:
        def __reduce__(self):
            return os.system, (f"touch {tmp_path / 'ran'}",)

    torch.save({"model": {}, "cfg": Command()}, tmp_path / "bad.pt", _use_new_zipfile_serialization=zipped)
    assert "bad.pt" in cli("import", tmp_path / "bad.pt", tmp_path / "out.pt", fails=True).err
    assert not (tmp_path / "ran").exists()
    torch.load(tmp_path / "bad.pt", weights_only=False)
    assert (tmp_path / "ran").exists()


def test_an_import_replaces_no_other_file(cli, peer, save, tmp_path):
    peer()
    assert "saved.pt" in cli("import", tmp_path / "hf", save(), fails=True).err
    assert "saved.pt" in cli("import", save(), tmp_path / "out.pt", fails=True).err


def test_an_imported_model_trains_on_and_teaches(cli, peer, corpus, exp, tmp_path):
    peer("Wav2Vec2ForPreTraining", num_codevectors_per_group=8)
    data = ("--manifest-dir", corpus / "manifests")
    run = ("--preset", "tiny", "--precision", "fp32", "--max-updates", 2, "--tensorboard", 0)
    command = ("pretrain", *data, *run, "--init-from", tmp_path / "hf", "--exp-dir")
    assert "head is reset" not in cli(*command, exp, "--objective", "wav2vec2").out
    assert metrics(exp, "valid")[-1]["update"] == 2
    cli("label", *data, "--checkpoint", tmp_path / "hf", "--label-dir", tmp_path, "--num-clusters", 5)
    assert "head is reset" in cli(*command, tmp_path / "hubert", "--label-dir", tmp_path).out
    data = ("--manifest-dir", corpus / "transcribed", "--max-duration", 21)
    cli("finetune", *data, *run, "--pretrained-dir", tmp_path / "hf", "--exp-dir", tmp_path / "ctc")
