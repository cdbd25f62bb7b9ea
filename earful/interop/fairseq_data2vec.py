"""fairseq's data2vec 2.0, whose settings and names have little in common with its older models'."""

import re
from typing import Any

import torch

from earful.batch import SAMPLE_RATE
from earful.interop.foreign import ForeignModel, Names, Weights, require
from earful.models.conv_frontend import parse_layout
from earful.settings import Values

NAME = "data2vec_multi"
TEACHER = "_ema"
_AUDIO = "modality_encoders.AUDIO."
_ENCODER = [
    ("alibi_scale", "bias.scales"),
    ("relative_positional_encoder.*.0", "position.convs.*"),
    ("context_encoder.norm", "norm"),
    ("blocks.*.attn.qkv", "layers.*.qkv"),
    ("blocks.*.attn.proj", "layers.*.attention_out"),
    ("blocks.*.norm1", "layers.*.attention_norm"),
    ("blocks.*.mlp.fc1", "layers.*.expand"),
    ("blocks.*.mlp.fc2", "layers.*.contract"),
    ("blocks.*.norm2", "layers.*.feed_forward_norm"),
]
NAMES: Names = [
    ("mask_vector", "backbone.mask_vector"),
    ("local_encoder.conv_layers.*.0", "backbone.frontend.blocks.*.conv"),
    ("local_encoder.conv_layers.*.2.1", "backbone.frontend.blocks.*.norm"),
    ("local_encoder.conv_layers.*.2", "backbone.frontend.blocks.*.norm"),
    ("project_features.1", "backbone.norm"),
    ("project_features.2", "backbone.projection"),
    *((theirs, f"backbone.encoder.{ours}") for theirs, ours in _ENCODER),
    *((f"{TEACHER}.{theirs}", f"teacher.encoder.{ours}") for theirs, ours in _ENCODER),
    ("decoder.blocks.*.0", "decoder.convs.*"),
    ("decoder.proj", "decoder.projection"),
]
_SUPPORTED = {"sample_rate": SAMPLE_RATE, "layer_norm_first": False, "norm_eps": 1e-5, "norm_affine": True}
_SUPPORTED_AUDIO = {
    "num_extra_tokens": 0,
    "conv_pos_pre_ln": False,
    "learned_alibi": False,
    "learned_alibi_scale_per_layer": False,
}
_SUPPORTED_DECODER = {"decoder_residual": True, "projection_layers": 1, "add_positions_all": False}


def read_data2vec(stored: dict[str, Any], weights: Weights, backbone_only: bool) -> ForeignModel:
    """The teacher's names in `weights` begin with `_ema.`."""
    audio = stored["modalities"]["audio"]
    decoder = audio.get("decoder") or {}
    require(stored, _SUPPORTED)
    require(audio, _SUPPORTED_AUDIO)
    if not backbone_only:
        require(decoder, _SUPPORTED_DECODER)
    width = stored["embed_dim"]
    heads = stored["num_heads"]
    depth = audio["conv_pos_depth"]
    settings: Values = {
        "objective": "data2vec2",
        "do_normalize": bool(stored.get("normalize", True)),
        "always_project": True,
        "extractor_mode": audio["extractor_mode"],
        "conv_feature_layers": parse_layout(audio["feature_encoder_spec"]),
        "encoder_layers": audio["prenet_depth"] + stored["depth"],
        "encoder_embed_dim": width,
        "encoder_ffn_embed_dim": int(width * stored["mlp_ratio"]),
        "encoder_attention_heads": heads,
        "conv_pos_stack": depth,
        "conv_pos": max(3, audio["conv_pos_width"] // depth),
        "conv_pos_groups": audio["conv_pos_groups"],
        "position_bias": "alibi" if audio["use_alibi_encoder"] else "none",
        "target_layers": min(stored["average_top_k_layers"], stored["depth"]),
        "dropout": stored["encoder_dropout"],
        **{name: stored[name] for name in ("attention_dropout", "activation_dropout", "dropout_input")},
    }
    if decoder:
        for name in ("decoder_dim", "decoder_layers", "decoder_kernel", "decoder_groups"):
            settings[name] = decoder[name]
    weights = renumbered(weights, audio["prenet_depth"]) | {"mask_vector": torch.zeros(width)}
    if audio["use_alibi_encoder"]:
        require(audio, {"num_alibi_heads": heads})
        # If it is not learned, only the settings have it.
        weights.setdefault("alibi_scale", torch.tensor([float(audio["alibi_scale"])]))
    weights |= {
        name: w.expand(heads) for name, w in weights.items() if name.endswith("alibi_scale") and len(w) == 1
    }
    notes = []
    parts = tuple(theirs.partition(".")[0] for theirs, _ in _ENCODER)
    if not backbone_only and any(name.startswith("decoder.") for name in weights):
        if not any(name.startswith(TEACHER) for name in weights):
            notes.append("It has no teacher, so that begins as a copy of the student.")
        copies = {f"{TEACHER}.{name}": w.clone() for name, w in weights.items() if name.startswith(parts)}
        weights = copies | weights
    return ForeignModel(settings, weights, NAMES, notes=notes)


def renumbered(weights: Weights, prenet: int) -> Weights:
    """One list of layers, as Large keeps its first ones apart, and position convolutions from 0."""

    def rename(name: str) -> str:
        name = name.replace(_AUDIO, "")
        name = re.sub(rf"^({TEACHER}\.|)blocks\.(\d+)", lambda m: f"{m[1]}blocks.{int(m[2]) + prenet}", name)
        name = re.sub(r"(?<=relative_positional_encoder\.)\d+", lambda m: str(int(m[0]) - 1), name)
        return name.replace("context_encoder.blocks", "blocks")

    return {rename(name): w.flatten() if name.endswith("alibi_scale") else w for name, w in weights.items()}
