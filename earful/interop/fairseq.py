"""fairseq's checkpoints, and icefall's, whose models descend from them."""

from pathlib import Path
from typing import Any

from torch import Tensor

from earful.batch import SAMPLE_RATE
from earful.config.components import RECOGNITION
from earful.errors import UserError
from earful.interop import fairseq_data2vec
from earful.interop.foreign import MASK_VECTOR, ForeignModel, Names, Weights, require
from earful.interop.pickles import plain
from earful.models.conv_frontend import parse_layout
from earful.models.zipformer.config import ZipformerConfig
from earful.settings import Values
from earful.text.files import TextReader
from earful.text.vocabulary import Vocabulary

_LAYER, _STACK = "backbone.encoder.layers.*.", "backbone.encoder.stacks.*."
_SHARED: Names = [
    ("mask_emb", MASK_VECTOR),
    ("feature_extractor.conv_layers.*.0", "backbone.frontend.blocks.*.conv"),
    ("feature_extractor.conv_layers.*.2.1", "backbone.frontend.blocks.*.norm"),
    ("feature_extractor.conv_layers.*.2", "backbone.frontend.blocks.*.norm"),
    ("layer_norm", "backbone.norm"),
    ("post_extract_proj", "backbone.projection"),
    # The Transformer
    ("encoder.pos_conv.0.weight_g", "backbone.encoder.position.magnitude"),
    ("encoder.pos_conv.0.weight_v", "backbone.encoder.position.direction"),
    ("encoder.pos_conv.0.parametrizations.weight.original0", "backbone.encoder.position.magnitude"),
    ("encoder.pos_conv.0.parametrizations.weight.original1", "backbone.encoder.position.direction"),
    ("encoder.pos_conv.0", "backbone.encoder.position"),
    ("encoder.layer_norm", "backbone.encoder.norm"),
    ("encoder.layers.*.self_attn.out_proj", _LAYER + "attention_out"),
    *((f"encoder.layers.*.self_attn.{part}_proj", f"{_LAYER}{part}_proj") for part in "qkv"),
    ("encoder.layers.*.self_attn_layer_norm", _LAYER + "attention_norm"),
    ("encoder.layers.*.fc1", _LAYER + "expand"),
    ("encoder.layers.*.fc2", _LAYER + "contract"),
    ("encoder.layers.*.final_layer_norm", _LAYER + "feed_forward_norm"),
    # The Zipformer
    ("encoder.encoders.*.downsample.bias", _STACK + "downsample_logits"),
    ("encoder.encoders.*.out_combiner.bypass_scale", _STACK + "out_combiner.scale"),
    *(
        (f"encoder.encoders.*.{inner}layers.*{theirs}", f"{_STACK}layers.*{ours}")
        for inner in ("", "encoder.")
        for theirs, ours in (
            (".bypass.bypass_scale", ".bypass.scale"),
            (".bypass_mid.bypass_scale", ".bypass_mid.scale"),
            ("", ""),
        )
    ),
]
_HEADS: dict[str, Names] = {
    "wav2vec2": [
        ("quantizer.vars", "quantiser.codebook"),
        ("quantizer.weight_proj", "quantiser.scorer"),
        ("project_q", "target_projection"),
        ("final_proj", "context_projection"),
    ],
    "cosine": [("label_embs_concat", "head.embeddings"), ("final_proj", "head.projection")],
    "linear": [("final_proj", "head")],
    RECOGNITION: [("proj", "ctc.output")],
}
_SUPPORTED = {
    "sample_rate": SAMPLE_RATE,
    "activation_fn": "gelu",
    "layer_type": "transformer",
    "pos_conv_depth": 1,
    "conv_pos_batch_norm": False,
    "quantize_input": False,
    "causal": False,
}
_SUPPORTED_HEADS = {"quantize_targets": True, "quantizer_depth": 1, "target_glu": False}
# Settings that have our names.
_COPIED = """extractor_mode conv_bias encoder_layers encoder_embed_dim encoder_ffn_embed_dim
    encoder_attention_heads layer_norm_first conv_pos conv_pos_groups dropout attention_dropout
    activation_dropout dropout_input latent_groups latent_vars logit_temp pos_dim"""
_PRETRAINED = ("wav2vec2", "hubert", fairseq_data2vec.NAME)
_FINETUNED = ("wav2vec_ctc", "hubert_ctc")


def read_fairseq(saved: dict[str, Any], path: Path, backbone_only: bool) -> ForeignModel:
    stored = _flatten(plain(saved.get("cfg") or saved["args"]))
    weights = _weights(saved)
    if stored["_name"] not in _FINETUNED:
        return _pretrained(stored, weights, backbone_only)
    inner = stored.get("w2v_args")
    if not isinstance(inner, dict):
        raise UserError("it does not hold the settings of its pretrained model, w2v_args.")
    weights = {name.removeprefix("w2v_encoder.").removeprefix("w2v_model."): w for name, w in weights.items()}
    notes = []
    if "label_embs_concat" in weights:
        del weights["label_embs_concat"]
        notes.append("The label embeddings, which fine-tuning never uses, are left out.")
    model = _pretrained(_flatten(inner), weights, backbone_only=True)
    if backbone_only:
        return model
    vocabulary, _ = Vocabulary.of_foreign(_symbols(saved, path), "<s>", "|")
    settings = model.settings | {"objective": RECOGNITION}
    names = [pair for pair in model.names if pair[1].startswith("backbone.")]
    names += _HEADS[RECOGNITION]
    return ForeignModel(settings, model.weights, names, vocabulary, notes, model.settings["objective"])


def read_icefall(saved: dict[str, Any], backbone_only: bool) -> ForeignModel:
    weights = _weights(saved)
    if "encoder.mask_emb" in weights:  # Fine-tuned.
        weights = {name.removeprefix("encoder."): weight for name, weight in weights.items()}
    stored = {name: value for name, value in saved.items() if isinstance(value, str | int | float)}
    zipformer = any(name.startswith("encoder.encoders.") for name in weights)
    needed = "downsampling_factor" if zipformer else "encoder_attention_heads"
    if needed not in stored or "conv_feature_layers" not in stored:
        raise UserError(
            "it does not hold the settings of a wav2vec 2.0 or HuBERT model. Give a checkpoint as fairseq "
            "or icefall's self-supervised recipe saves it in training, or a transformers folder."
        )
    notes = []
    if "do_normalize" not in stored:
        notes.append("It does not state do_normalize, so icefall's default of 1 is assumed.")
    stored |= {"_name": "hubert", "normalize": stored.get("do_normalize", True)}
    model = _pretrained(stored, weights, backbone_only)
    sizes = {
        name: tuple(map(int, str(stored[name]).split(",")))
        for name in ZipformerConfig.rules()
        if name in stored and ZipformerConfig.kind(name) == tuple[int, ...]
    }
    settings = model.settings | ({"encoder": "zipformer", **sizes} if zipformer else {})
    return ForeignModel(settings, weights, model.names, notes=notes)


def _weights(saved: dict[str, Any]) -> Weights:
    teacher = saved["model"].get(fairseq_data2vec.TEACHER) or {}
    state = saved["model"] | {f"{fairseq_data2vec.TEACHER}.{name}": w for name, w in teacher.items()}
    return {name.removeprefix("module."): w for name, w in state.items() if isinstance(w, Tensor)}


def _flatten(config: dict[str, Any]) -> dict[str, Any]:
    """Hydra's settings come in sections, and the older ones in a single namespace."""
    if not isinstance(config.get("model"), dict):
        return config | {"_name": config.get("arch")}
    model = config["model"]
    task = config.get("task") or {}
    audio = {name: task[name] for name in ("normalize", "sample_rate") if name in task}
    return model | audio | {"_name": model.get("_name") or model.get("arch")}


def _pretrained(stored: dict[str, Any], weights: Weights, backbone_only: bool) -> ForeignModel:
    if stored["_name"] not in _PRETRAINED:
        known = ", ".join([*_PRETRAINED, *_FINETUNED])
        raise UserError(f"it is a {stored['_name']} model, and Earful supports only {known}.")
    stored = {name: value for name, value in stored.items() if value is not None}
    if stored["_name"] == fairseq_data2vec.NAME:
        return fairseq_data2vec.read_data2vec(stored, weights, backbone_only)
    require(stored, _SUPPORTED if backbone_only else _SUPPORTED | _SUPPORTED_HEADS)
    settings: Values = {name: stored[name] for name in _COPIED.split() if name in stored}
    settings |= {"objective": stored["_name"], "do_normalize": bool(stored.get("normalize"))}
    if "conv_feature_layers" in stored:
        settings["conv_feature_layers"] = parse_layout(stored["conv_feature_layers"])
    head = "wav2vec2"
    if stored["_name"] == "hubert":
        head = "cosine" if "label_embs_concat" in weights else "linear"
        rows = weights.get("label_embs_concat", weights.get("final_proj.weight"))
        settings |= {"hubert_head": head, "num_classes": 2 if rows is None else len(rows)}
    settings["final_dim"] = stored.get("final_dim") or stored.get("encoder_embed_dim", 256)
    settings["latent_dim"] = stored.get("latent_dim") or None
    return ForeignModel(settings, weights, [*_SHARED, *_HEADS[head]])


def _symbols(saved: dict[str, Any], path: Path) -> list[str]:
    if dictionary := plain((saved.get("task_state") or {}).get("target_dictionary")):
        return dictionary["symbols"]
    listing = path.with_name("dict.ltr.txt")
    if not listing.is_file():
        raise UserError(
            f"it does not hold its letters. Put its {listing.name} beside it, or use `earful import "
            "--backbone-only 1`."
        )
    lines = (line for _, line in TextReader().lines(listing))
    return ["<s>", "<pad>", "</s>", "<unk>", *(line.split()[0] for line in lines if line.strip())]
