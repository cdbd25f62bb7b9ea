"""transformers' names for our weights and settings. Import and export both read these tables."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from earful.interop.foreign import MASK_VECTOR, Names

_LAYER, _POSITION = "backbone.encoder.layers.*.", "backbone.encoder.position"
_INPUT: Names = [
    ("masked_spec_embed", MASK_VECTOR),
    ("feature_extractor.conv_layers.*.conv", "backbone.frontend.blocks.*.conv"),
    ("feature_extractor.conv_layers.*.layer_norm", "backbone.frontend.blocks.*.norm"),
    ("feature_projection.layer_norm", "backbone.norm"),
    ("feature_projection.projection", "backbone.projection"),
]
_TRANSFORMER: Names = [
    *_INPUT,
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
    ("encoder.layers.*.adapter_layer.norm", _LAYER + "adapter.norm"),
    ("encoder.layers.*.adapter_layer.linear_1", _LAYER + "adapter.down"),
    ("encoder.layers.*.adapter_layer.linear_2", _LAYER + "adapter.up"),
]
_CONFORMER_LAYER = {
    "ffn1_layer_norm": "first_feed_forward.norm",
    "ffn1.intermediate_dense": "first_feed_forward.expand",
    "ffn1.output_dense": "first_feed_forward.contract",
    "self_attn_layer_norm": "attention_norm",
    "self_attn.linear_q": "attention.query",
    "self_attn.linear_k": "attention.key",
    "self_attn.linear_v": "attention.value",
    "self_attn.linear_out": "attention.out",
    "self_attn.distance_embedding.weight": "attention.offset_keys",
    "self_attn.linear_pos": "attention.position",
    "self_attn.pos_bias_u": "attention.content_bias",
    "self_attn.pos_bias_v": "attention.position_bias",
    "conv_module.layer_norm": "convolution.norm",
    "conv_module.pointwise_conv1": "convolution.expand",
    "conv_module.depthwise_conv": "convolution.depthwise",
    "conv_module.pointwise_conv2": "convolution.out",
    "ffn2_layer_norm": "second_feed_forward.norm",
    "ffn2.intermediate_dense": "second_feed_forward.expand",
    "ffn2.output_dense": "second_feed_forward.contract",
    "final_layer_norm": "norm",
}
_CONFORMER: Names = [
    *_INPUT,
    *((f"encoder.layers.*.{theirs}", _LAYER + ours) for theirs, ours in _CONFORMER_LAYER.items()),
    ("encoder.layer_norm", "backbone.encoder.norm"),
]
_OUTPUT_ADAPTER: Names = [
    ("adapter.proj", "backbone.adapter.projection"),
    ("adapter.proj_layer_norm", "backbone.adapter.projection_norm"),
    ("adapter.layers.0.residual_layer_norm", "backbone.adapter.residual.norm"),
    ("adapter.layers.0.residual_conv", "backbone.adapter.residual.conv"),
    ("adapter.layers.0.self_attn_layer_norm", "backbone.adapter.attention_in.norm"),
    ("adapter.layers.0.self_attn_conv", "backbone.adapter.attention_in.conv"),
    *((f"adapter.layers.0.self_attn.linear_{part}", f"backbone.adapter.{part}_proj") for part in "qkv"),
    ("adapter.layers.0.self_attn.linear_out", "backbone.adapter.attention_out"),
    ("adapter.layers.0.ffn_layer_norm", "backbone.adapter.feed_forward_norm"),
    ("adapter.layers.0.ffn.intermediate_dense", "backbone.adapter.expand"),
    ("adapter.layers.0.ffn.output_dense", "backbone.adapter.contract"),
]
HEADS: Names = [
    ("quantizer.codevectors", "quantiser.codebook"),
    ("quantizer.weight_proj", "quantiser.scorer"),
    ("project_q", "target_projection"),
    ("project_hid", "context_projection"),
    ("lm_head", "ctc.output"),
]

# Settings, theirs -> ours. Both sides default to the Base model.
_STACK_SETTINGS = {
    "num_hidden_layers": "encoder_layers",
    "hidden_size": "encoder_embed_dim",
    "intermediate_size": "encoder_ffn_embed_dim",
    "num_attention_heads": "encoder_attention_heads",
    "hidden_dropout": "dropout",
    "attention_dropout": "attention_dropout",
    "activation_dropout": "activation_dropout",
    "feat_proj_dropout": "dropout_input",
}
_WAV2VEC2_SETTINGS = _STACK_SETTINGS | {
    "conv_bias": "conv_bias",
    "feat_extract_norm": "extractor_mode",
    "num_codevector_groups": "latent_groups",
    "num_codevectors_per_group": "latent_vars",
    "codevector_dim": "latent_dim",
    "proj_codevector_dim": "final_dim",
}
_TRANSFORMER_SETTINGS = _WAV2VEC2_SETTINGS | {
    "do_stable_layer_norm": "layer_norm_first",
    "num_conv_pos_embeddings": "conv_pos",
    "num_conv_pos_embedding_groups": "conv_pos_groups",
}
_CONFORMER_SETTINGS = {
    "position_embeddings_type": "attention_positions",
    "conv_depthwise_kernel_size": "depthwise_kernel",
    "hidden_act": "conformer_activation",
}
CONV_KEYS = ("conv_dim", "conv_kernel", "conv_stride")  # The columns of --conv-feature-layers.
# Our setting -> their word -> our word. An export takes the first that fits.
WORDS = {
    "extractor_mode": {"group": "default", "layer": "layer_norm"},
    "attention_positions": {
        "rotary": "rotary-input",
        "relative": "transformer-xl",
        "relative_key": "relative-key",
    },
    "conformer_activation": {"swish": "swish", "silu": "swish", "gelu": "gelu"},
}

# The only values of their other settings that Earful supports.
_SUPPORTED = {
    "feat_extract_activation": "gelu",
    "layer_norm_eps": 1e-5,
    "feat_proj_layer_norm": True,
    "conv_pos_batch_norm": False,
    "rotary_embedding_base": 10_000,
    "use_intermediate_ffn_before_adapter": False,
}
_SUPPORTED_TRANSFORMER = _SUPPORTED | {"hidden_act": "gelu", "add_adapter": False}
SUPPORTED_OUTPUT_ADAPTER = {
    "num_adapter_layers": 1,
    "adapter_kernel_size": 3,
    "adapter_stride": 2,
    "adapter_act": "relu",
}


class Family(NamedTuple):
    name: str  # Its classes begin with it.
    prefix: str  # Of the backbone's weights, beside a head.
    objective: str
    settings: Mapping[str, str] = _TRANSFORMER_SETTINGS
    implied: Mapping[str, object] = {}  # Our settings that it has no key for, or another default.
    names: Names = _TRANSFORMER
    supported: Mapping[str, object] = _SUPPORTED_TRANSFORMER


# By model_type. Earful lacks the losses of data2vec 1.0 and w2v-BERT, and their successors stand in.
FAMILIES = {
    "wav2vec2": Family(
        "Wav2Vec2", "wav2vec2", "wav2vec2", _TRANSFORMER_SETTINGS | {"adapter_attn_dim": "adapter_dim"}
    ),
    "hubert": Family(
        "Hubert", "hubert", "hubert", _TRANSFORMER_SETTINGS | {"adapter_attn_dim": "adapter_dim"}
    ),
    "wavlm": Family(
        "WavLM",
        "wavlm",
        "wavlm",
        _TRANSFORMER_SETTINGS | {"num_buckets": "bias_buckets", "max_bucket_distance": "bias_distance"},
        {"position_bias": "gated"},
    ),
    "data2vec-audio": Family(
        "Data2VecAudio",
        "data2vec_audio",
        "data2vec2",
        {theirs: ours for theirs, ours in _TRANSFORMER_SETTINGS.items() if ours != "layer_norm_first"}
        | {"num_conv_pos_embeddings": "conv_pos_stack", "conv_pos_kernel_size": "conv_pos"},
        {"extractor_mode": "layer_norm", "conv_pos_stack": 5, "conv_pos": 19},
    ),
    "wav2vec2-conformer": Family(
        "Wav2Vec2Conformer",
        "wav2vec2_conformer",
        "wav2vec2",
        _WAV2VEC2_SETTINGS | _CONFORMER_SETTINGS,
        {
            "encoder": "conformer",
            "attention_positions": "transformer-xl",
            "conformer_activation": "gelu",
            "depthwise_causal": False,
            "depthwise_norm": "batch",
            "final_norm": True,
        },
        [*_CONFORMER, ("encoder.layers.*.conv_module.batch_norm", _LAYER + "convolution.depthwise_norm")],
        _SUPPORTED | {"add_adapter": False},
    ),
    "wav2vec2-bert": Family(
        "Wav2Vec2Bert",
        "wav2vec2_bert",
        "bestrq",
        _STACK_SETTINGS
        | _CONFORMER_SETTINGS
        | {
            "left_max_position_embeddings": "max_left_offset",
            "right_max_position_embeddings": "max_right_offset",
        },
        {
            "frontend": "kaldi",
            "encoder": "conformer",
            "encoder_layers": 24,
            "encoder_embed_dim": 1024,
            "encoder_ffn_embed_dim": 4096,
            "encoder_attention_heads": 16,
            "attention_positions": "relative-key",
            "depthwise_causal": True,
            "depthwise_norm": "layer",
            "final_norm": False,
        },
        [
            *_CONFORMER,
            ("encoder.layers.*.conv_module.depthwise_layer_norm", _LAYER + "convolution.depthwise_norm"),
            *_OUTPUT_ADAPTER,
        ],
        _SUPPORTED,
    ),
}
CONV_ADAPTER = "-conv-adapter"  # It ends the model_type of a family with Earful's convolutions.
# What wav2vec2-conformer stores and never reads, or works out from its settings.
UNUSED_IN_CONFORMER = re.compile(r".*(\.pos_conv_embed\..+|\.num_batches_tracked|\.inv_freq)")
NORMALISATION_EPS = 1e-7


def with_conv_adapter(family: Family) -> Family:
    """As custom_code/modeling_conv_adapter.py has it."""
    own = {"conv_adapter_dim": "output_adapter_dim", "conv_adapter_layers": "output_adapter_convs"}
    names = [("conv_adapter", "backbone.adapter"), *family.names]
    return family._replace(settings={**family.settings, **own}, names=names)
