"""transformers' names for our weights and settings. Import and export both read these tables."""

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
    ("encoder.pos_conv_embed.conv", _POSITION),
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
EXTRACTOR_MODES = {"group": "default", "layer": "layer_norm"}
NORMALISATION_EPS = 1e-7
