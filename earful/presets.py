"""Defaults by size. Base and large are the published settings.

A preset maps a condition to settings. The condition is a set of choices that must all hold, and later
entries override earlier ones. What no entry sets keeps the default of its dataclass, which is Base's.
"""

from collections.abc import Collection

from earful.config import Values
from earful.models.conv_layout import standard_layout

_NO_DROPOUT = {"dropout_input": 0.0, "dropout_features": 0.0, "dropout": 0.0, "attention_dropout": 0.0}

PRESETS: dict[str, dict[str, Values]] = {
    # Minutes of audio on a laptop: for the sample and for tests.
    "tiny": {
        "": {
            **_NO_DROPOUT,
            "max_duration": 16.0,
            "min_keep_size": 8000,
            "max_sample_size": 64_080,
            "feature_grad_mult": 1.0,
            "clip_norm": 10.0,
            "final_dim": 64,
            "collapse_patience": 500,
            "average_period": 10,
        },
        "conv": {"conv_feature_layers": standard_layout(32)},
        "transformer": {
            "encoder_layers": 2,
            "encoder_embed_dim": 96,
            "encoder_ffn_embed_dim": 256,
            "encoder_attention_heads": 4,
            "conv_pos": 32,
            "conv_pos_groups": 4,
            "encoder_layerdrop": 0.0,
        },
        "hubert": {"mask_prob": 0.65, "mask_length": 5},
        "wav2vec2": {
            "mask_length": 5,
            "latent_vars": 32,
            "num_negatives": 20,
            "latent_temp": (2.0, 0.5, 0.999),
        },
        "adamw": {"lr": 2e-3},
        "linear": {"warmup_updates": 100, "total_updates": 1500, "final_lr_factor": 0.05},
    },
    # Hours of audio on a CPU or one small GPU.
    "small": {
        "": {
            **_NO_DROPOUT,
            "max_duration": 32.0,
            "max_sample_size": 64_080,
            "feature_grad_mult": 1.0,
            "clip_norm": 10.0,
            "final_dim": 128,
            "collapse_patience": 1000,
            "average_period": 20,
        },
        "conv": {"conv_feature_layers": standard_layout(64)},
        "transformer": {
            "encoder_layers": 4,
            "encoder_embed_dim": 192,
            "encoder_ffn_embed_dim": 768,
            "encoder_attention_heads": 4,
            "conv_pos": 32,
            "conv_pos_groups": 8,
            "encoder_layerdrop": 0.0,
        },
        "hubert": {"mask_prob": 0.65, "mask_length": 5},
        "wav2vec2": {
            "mask_length": 5,
            "latent_vars": 64,
            "num_negatives": 50,
            "latent_temp": (2.0, 0.5, 0.9995),
        },
        "adamw": {"lr": 1e-3},
        "linear": {"warmup_updates": 200, "total_updates": 3000, "final_lr_factor": 0.05},
    },
    "base": {
        "hubert": {"update_duration": 32 * 87.5, "mask_prob": 0.8, "clip_norm": 10.0},
        "wav2vec2": {"update_duration": 64 * 87.5},
    },
    "large": {
        "": {
            **_NO_DROPOUT,
            "do_normalize": True,
            "feature_grad_mult": 1.0,
            "final_dim": 768,
            "max_sample_size": 320_000,
        },
        "conv": {"extractor_mode": "layer_norm"},
        "transformer": {
            "encoder_layers": 24,
            "encoder_embed_dim": 1024,
            "encoder_ffn_embed_dim": 4096,
            "encoder_attention_heads": 16,
            "layer_norm_first": True,
            "encoder_layerdrop": 0.0,
        },
        "hubert": {
            "max_duration": 56.25,
            "update_duration": 128 * 56.25,
            "mask_prob": 0.8,
            "clip_norm": 1.0,
            "lr": 1.5e-3,
        },
        "wav2vec2": {
            "max_duration": 75.0,
            "update_duration": 128 * 75.0,
            "conv_bias": True,
            "feature_penalty": 0.0,
            "latent_temp": (2.0, 0.1, 0.999995),
            "lr": 5e-3,
            "total_updates": 1_000_000,
        },
    },
}


def preset_values(preset: str, chosen: Collection[str]) -> Values:
    """`chosen` holds the names of the run's components."""
    values: Values = {}
    for condition, settings in PRESETS[preset].items():
        if set(condition.split()).issubset(chosen):
            values |= settings
    return values
