"""Omnilingual ASR's wav2vec 2.0 and CTC files, in fairseq2's format. They hold weights and no settings."""

from pathlib import Path
from typing import Any

from torch import Tensor

from earful.config.components import RECOGNITION
from earful.errors import UserError, some_of
from earful.interop.foreign import MASK_VECTOR, ForeignModel, Names, Weights
from earful.models.conv_frontend import standard_layout
from earful.settings import Values
from earful.text.rule import BOUNDARY
from earful.text.vocabulary import Vocabulary

_FRONTEND = "encoder_frontend."
_CONVS, _POSITION = _FRONTEND + "feature_extractor.layers.", _FRONTEND + "pos_encoder.conv"
_LAYER = "backbone.encoder.layers.*."
_BACKBONE: Names = [
    ("masker.temporal_mask_embed", MASK_VECTOR),
    (_CONVS + "*.conv", "backbone.frontend.blocks.*.conv"),
    (_CONVS + "*.layer_norm", "backbone.frontend.blocks.*.norm"),
    (_FRONTEND + "post_extract_layer_norm", "backbone.norm"),
    (_FRONTEND + "model_dim_proj", "backbone.projection"),
    (_POSITION + ".weight_g", "backbone.encoder.position.magnitude"),
    (_POSITION + ".weight_v", "backbone.encoder.position.direction"),
    (_POSITION, "backbone.encoder.position"),
    ("encoder.layers.*.self_attn_layer_norm", _LAYER + "attention_norm"),
    *((f"encoder.layers.*.self_attn.{part}_proj", f"{_LAYER}{part}_proj") for part in "qkv"),
    ("encoder.layers.*.self_attn.output_proj", _LAYER + "attention_out"),
    ("encoder.layers.*.ffn_layer_norm", _LAYER + "feed_forward_norm"),
    ("encoder.layers.*.ffn.inner_proj", _LAYER + "expand"),
    ("encoder.layers.*.ffn.output_proj", _LAYER + "contract"),
    ("encoder.layer_norm", "backbone.encoder.norm"),
]
_PRETRAINING_HEAD: Names = [
    ("quantizer.entries", "quantiser.codebook"),
    ("quantizer.entry_proj", "quantiser.scorer"),
    ("final_target_proj", "target_projection"),
    ("final_proj", "context_projection"),
]
# What every size has, and no shape shows.
_DESIGN: Values = {
    "extractor_mode": "layer_norm",
    "conv_bias": True,
    "layer_norm_first": True,
    "encoder_attention_heads": 16,
    "do_normalize": True,
}
_TOKENISERS = ("omniASR_tokenizer.model", "omniASR_tokenizer_written_v2.model")


def is_fairseq2(saved: dict[str, Any]) -> bool:
    return any(name.startswith(_FRONTEND) for name in _weights(saved))


def read_omnilingual(saved: dict[str, Any], path: Path, backbone_only: bool) -> ForeignModel:
    weights = _weights(saved)
    weights.pop("quantizer.num_updates", None)
    settings = _DESIGN | _sizes(weights) | {"objective": "wav2vec2"}
    notes = ["It holds no settings, so Omnilingual's are assumed: 16 attention heads and normalised audio."]
    if backbone_only or "final_proj.weight" not in weights:
        return ForeignModel(settings, weights, _BACKBONE, notes=notes)
    outputs = len(weights["final_proj.weight"])
    if "quantizer.entries" not in weights:
        names = [*_BACKBONE, ("final_proj", "ctc.output")]
        settings |= {"objective": RECOGNITION}
        return ForeignModel(settings, weights, names, _vocabulary(path, outputs), notes, "wav2vec2")
    _, entries, entry_width = weights["quantizer.entries"].shape
    width = weights["final_target_proj.weight"].size(1)
    groups = width // entry_width
    settings |= {
        "final_dim": outputs,
        "latent_dim": width,
        "latent_groups": groups,
        "latent_vars": entries // groups,
    }
    return ForeignModel(settings, weights, [*_BACKBONE, *_PRETRAINING_HEAD], notes=notes)


def _weights(saved: dict[str, Any]) -> Weights:
    state = saved["model"] if isinstance(saved.get("model"), dict) else saved
    return {str(name).removeprefix("module."): w for name, w in state.items() if isinstance(w, Tensor)}


def _sizes(weights: Weights) -> Values:
    expand = "encoder.layers.0.ffn.inner_proj.weight"
    needed = (_CONVS + "0.layer_norm.weight", _POSITION + ".weight_v", expand, "encoder.layer_norm.weight")
    if absent := [name for name in needed if name not in weights]:
        raise UserError(
            f"it lacks {some_of(absent)}. Of fairseq2's models, Earful reads only Omnilingual's W2V and CTC."
        )
    width, group_width, kernel = weights[_POSITION + ".weight_v"].shape
    return {
        "conv_feature_layers": standard_layout(len(weights[_CONVS + "0.layer_norm.weight"])),
        "conv_pos": kernel,
        "conv_pos_groups": width // group_width,
        "encoder_embed_dim": width,
        "encoder_ffn_embed_dim": len(weights[expand]),
        "encoder_layers": len({name.split(".")[2] for name in weights if name.startswith("encoder.layers.")}),
    }


def _vocabulary(path: Path, outputs: int) -> Vocabulary:
    """From the SentencePiece file beside it that has a piece for each output. The first is the blank."""
    for tokeniser in map(path.with_name, _TOKENISERS):
        if tokeniser.is_file() and len(pieces := Vocabulary.of_bpe_model(tokeniser).tokens[1:]) == outputs:
            return Vocabulary.of_foreign(pieces, pieces[0], BOUNDARY)[0]
    raise UserError(
        f"it does not hold its {outputs:,} tokens. Put its {_TOKENISERS[0]} beside it, or {_TOKENISERS[1]} "
        "for a v2 model, or use `earful import --backbone-only 1`."
    )
