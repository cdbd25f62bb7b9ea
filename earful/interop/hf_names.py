"""transformers' names for our weights and settings. Import and export both read these tables."""

from collections.abc import Mapping
from typing import NamedTuple

from earful.interop.foreign import MASK_VECTOR, Names

_LAYER, _POSITION = "backbone.encoder.layers.*.", "backbone.encoder.position"
BACKBONE: Names = [
    ("masked_spec_embed", MASK_VECTOR),
    ("feature_extractor.conv_layers.*.conv", "backbone.frontend.blocks.*.conv"),
    ("feature_extractor.conv_layers.*.layer_norm", "backbone.frontend.blocks.*.norm"),
    ("feature_projection.layer_norm", "backbone.norm"),
    ("feature_projection.projection", "backbone.projection"),
    ("encoder.pos_conv_embed.conv.parametrizations.weight.original0", _POSITION + ".magnitude"),
    ("encoder.pos_conv_embed.conv.parametrizations.weight.original1", _POSITION + ".direction"),
    ("encoder.pos_conv_embed.conv.weight_g", _POSITION + ".magnitude"),
    ("encoder.pos_conv_embed.conv.weight_v", _POSITION + ".direction"),
    ("encoder.pos_conv_embed.layers.*.conv", _POSITION + ".convs.*"),
    ("encoder.pos_conv_embed.conv", _POSITION),
    ("encoder.layers.0.attention.rel_attn_embed.weight", "backbone.encoder.bias.table"),
    ("encoder.layers.*.attention.gru_rel_pos_linear", _LAYER + "gate.linear"),
    ("encoder.layers.*.attention.gru_rel_pos_const", _LAYER + "gate.scale"),
    ("encoder.layer_norm", "backbone.encoder.norm"),
    ("encoder.layers.*.attention.out_proj", _LAYER + "attention_out"),
    *((f"encoder.layers.*.attention.{part}_proj", f"{_LAYER}{part}_proj") for part in "qkv"),
    ("encoder.layers.*.layer_norm", _LAYER + "attention_norm"),
    ("encoder.layers.*.feed_forward.intermediate_dense", _LAYER + "expand"),
    ("encoder.layers.*.feed_forward.output_dense", _LAYER + "contract"),
    ("encoder.layers.*.final_layer_norm", _LAYER + "feed_forward_norm"),
]
HEADS: Names = [
    ("quantizer.codevectors", "quantiser.codebook"),
    ("quantizer.weight_proj", "quantiser.scorer"),
    ("project_q", "target_projection"),
    ("project_hid", "context_projection"),
    ("lm_head", "ctc.output"),
]
# theirs -> ours. Both sides default to the Base model.
SETTINGS = {
    "conv_bias": "conv_bias",
    "num_hidden_layers": "encoder_layers",
    "hidden_size": "encoder_embed_dim",
    "intermediate_size": "encoder_ffn_embed_dim",
    "num_attention_heads": "encoder_attention_heads",
    "do_stable_layer_norm": "layer_norm_first",
    "num_conv_pos_embeddings": "conv_pos",
    "num_conv_pos_embedding_groups": "conv_pos_groups",
    "hidden_dropout": "dropout",
    "attention_dropout": "attention_dropout",
    "activation_dropout": "activation_dropout",
    "feat_proj_dropout": "dropout_input",
    "num_codevector_groups": "latent_groups",
    "num_codevectors_per_group": "latent_vars",
    "codevector_dim": "latent_dim",
    "proj_codevector_dim": "final_dim",
}


class Family(NamedTuple):
    name: str  # Its classes begin with it.
    prefix: str  # Of the backbone's weights, beside a head.
    objective: str
    settings: Mapping[str, str] = SETTINGS
    implied: Mapping[str, object] = {}  # Our settings that it has no key for, or another default.


# By model_type. Earful lacks data2vec 1.0's loss, and its successor stands in.
FAMILIES = {
    "wav2vec2": Family("Wav2Vec2", "wav2vec2", "wav2vec2"),
    "hubert": Family("Hubert", "hubert", "hubert"),
    "wavlm": Family(
        "WavLM",
        "wavlm",
        "wavlm",
        SETTINGS | {"num_buckets": "bias_buckets", "max_bucket_distance": "bias_distance"},
        {"position_bias": "gated"},
    ),
    "data2vec-audio": Family(
        "Data2VecAudio",
        "data2vec_audio",
        "data2vec2",
        {theirs: ours for theirs, ours in SETTINGS.items() if ours != "layer_norm_first"}
        | {"num_conv_pos_embeddings": "conv_pos_stack", "conv_pos_kernel_size": "conv_pos"},
        {"extractor_mode": "layer_norm", "conv_pos_stack": 5, "conv_pos": 19},
    ),
}
EXTRACTOR_MODES = {"group": "default", "layer": "layer_norm"}
NORMALISATION_EPS = 1e-7
