"""Defaults by size. Base and large are the published settings.

A preset maps conditions to settings. A condition names choices that must all hold (a|b is either), and
later entries override earlier ones. What no entry sets keeps its dataclass's default, which is Base's.
"""

from collections.abc import Collection

from earful.config import Values
from earful.models.conv_layout import standard_layout

_NO_DROPOUT = {"dropout_input": 0.0, "dropout_features": 0.0, "dropout": 0.0, "attention_dropout": 0.0}
_ZIPFORMER = {"hubert_head": "linear"}
_FBANK = {
    "feature_penalty": 0.0,
    "feature_grad_mult": 1.0,
}  # Its output is normalised, and needs no restraint.
_SCALED_ADAM = {"clip_norm": 0.0}  # It clips by itself.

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
        "fbank": {**_FBANK, "num_mel_bins": 40, "fbank_channels": (4, 8, 16), "ref_duration": 1.0},
        "zipformer": {
            **_ZIPFORMER,
            "downsampling_factor": (1, 2),
            "num_encoder_layers": (1,),
            "encoder_dim": (64, 96),
            "encoder_unmasked_dim": (64,),
            "feedforward_dim": (128, 192),
            "num_heads": (2,),
            "query_head_dim": (16,),
            "cnn_module_kernel": (15,),
            "ref_duration": 1.0,
        },
        "scaled-adam": _SCALED_ADAM,
        "eden": {"warmup_batches": 100.0, "lr_batches": 500.0, "lr_epochs": 100.0, "max_updates": 600},
        "adamw": {"lr": 2e-3},
        "linear": {"warmup_updates": 100, "total_updates": 1500, "final_lr_factor": 0.05},
        "linear wav2vec2": {"total_updates": 800},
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
        # Short crops put more speakers in a batch, and the unmasked loss gets the convolutions going early.
        "hubert": {
            "mask_length": 5,
            "max_sample_size": 32_080,
            "pred_nomask_weight": 0.5,
            "feature_penalty": 1.0,
        },
        "wav2vec2": {
            "mask_length": 5,
            "latent_vars": 64,
            "num_negatives": 50,
            "latent_temp": (2.0, 0.5, 0.9995),
        },
        "fbank": {
            **_FBANK,
            "num_mel_bins": 40,
            "fbank_channels": (4, 8, 16),
            "fbank_dropout": 0.0,
            "ref_duration": 4.0,
        },
        # Dropout that is shared over time, and skipped branches, are too much noise for so few clips.
        "zipformer": {
            **_ZIPFORMER,
            "regularisers": False,
            "feedforward_dropout": 0.0,
            "downsampling_factor": (2, 4, 2),
            "num_encoder_layers": (1,),
            "encoder_dim": (96, 128, 96),
            "encoder_unmasked_dim": (96,),
            "feedforward_dim": (192, 256, 192),
            "num_heads": (2,),
            "query_head_dim": (16,),
            "cnn_module_kernel": (15,),
            "ref_duration": 4.0,
        },
        "zipformer hubert": {"logit_temp": 1.0},  # At 0.1, the linear head starts from a loss of 25.
        "fbank hubert": {
            "mask_prob": 0.55,
            "mask_length": 6,
            "max_sample_size": 64_080,
            "pred_nomask_weight": 0.1,
        },
        "scaled-adam": _SCALED_ADAM,
        "eden": {"warmup_batches": 100.0, "lr_batches": 500.0, "lr_epochs": 20.0, "max_updates": 2500},
        "adamw": {"lr": 1e-3},
        "adamw hubert": {"lr": 2e-3},
        "linear": {"warmup_updates": 200, "total_updates": 2500, "final_lr_factor": 0.05},
    },
    "base": {
        "hubert": {"update_duration": 32 * 87.5, "mask_prob": 0.8, "clip_norm": 10.0},
        "wav2vec2": {"update_duration": 64 * 87.5},
        "zipformer": {**_ZIPFORMER, "max_duration": 300.0, "update_duration": 4800.0},
        "fbank": _FBANK,
        "scaled-adam": _SCALED_ADAM,
        "eden": {"num_epochs": 100},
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
        # No large Zipformer is published for pretraining. This one is about the large Transformer's size.
        "zipformer": {
            **_ZIPFORMER,
            "num_encoder_layers": (2, 2, 4, 5, 4, 2),
            "encoder_dim": (256, 512, 768, 1024, 768, 512),
            "encoder_unmasked_dim": (256, 256, 384, 384, 384, 256),
            "feedforward_dim": (768, 1024, 2048, 3072, 2048, 1024),
        },
        "fbank": _FBANK,
        "scaled-adam": _SCALED_ADAM,
        "eden": {"num_epochs": 100},
    },
}


def _length(updates: int) -> Values:
    return {"total_updates": updates, "max_updates": updates, "num_epochs": None}


# Laid over the preset. For base these are wav2vec 2.0's published settings, which large borrows.
FINETUNING: dict[str, Values] = {
    "": {
        **_NO_DROPOUT,
        "activation_dropout": 0.1,
        "min_keep_size": 1600,
        "full_libri": False,
        "clip_norm": 0.0,
        "adam_eps": 1e-8,
        "weight_decay": 0.0,
        "collapse_patience": 0,
    },
    "base|large": {
        "max_duration": 200.0,
        "update_duration": 1600.0,
        "mask_prob": 0.65,
        "mask_channel_prob": 0.5,
        "mask_channel_length": 64,
        "encoder_layerdrop": 0.1,
        "feature_grad_mult": 0.0,
        "base_lr": 0.001,
    },
    # An epoch of the smaller subsets is only a few updates.
    "base|large 1h": {
        **_length(13_000),
        "lr": 5e-5,
        "freeze_finetune_updates": 10_000,
        "mask_channel_prob": 0.25,
        "epoch_interval": 100,
    },
    "base|large 10h": {
        **_length(20_000),
        "lr": 5e-5,
        "freeze_finetune_updates": 10_000,
        "encoder_layerdrop": 0.05,
        "epoch_interval": 20,
    },
    "base|large 100h": {**_length(80_000), "lr": 3e-5},
    "base|large eden pretrained": {"lr_batches": 100_000.0, "lr_epochs": 100.0, "warmup_batches": 0.0},
    "base|large scratch": {
        "feature_grad_mult": 1.0,
        "freeze_finetune_updates": 0,
        "lr": 3e-4,
        "base_lr": 0.045,
    },
    "three-stage|linear": {"max_updates": None},  # These schedules have an end of their own.
    "tiny|small": {
        "mask_prob": 0.1,
        "mask_length": 5,
        "total_updates": 3000,
        "base_lr": 0.02,
        "clip_norm": 10.0,
    },
    "tiny": {
        "lr": 3e-3,
        "joiner_dim": 128,
        "mask_prob": 0.0,
        "activation_dropout": 0.0,
        "fbank_dropout": 0.0,
    },
    "small": {"lr": 1e-3, "joiner_dim": 256, "max_duration": 40.0},
}

# Laid over both. They stand apart so that a run which began without them can resume as it was.
REVISIONS: dict[str, Values] = {
    "small zipformer fbank hubert": {"max_duration": 17.0, "max_sample_size": 48_080},
    "small zipformer fbank hubert eden": {"lr_batches": 300.0, "lr_epochs": 6.0, "max_updates": 15_000},
    # A head that learns first, and fast, finds the alignment before the encoder forgets what it knew.
    "small pretrained adamw ctc": {"freeze_finetune_updates": 60, "lr_mult": ("ctc=10",)},
    "small pretrained adamw ctc zipformer fbank": {"lr": 2e-3, "mask_prob": 0.3, "mask_length": 4},
}


def preset_values(preset: str, chosen: Collection[str]) -> Values:
    """`chosen` holds the names of the run's components."""
    return _matching(PRESETS[preset], chosen)


def finetuning_values(chosen: Collection[str]) -> Values:
    """`chosen` also holds the preset, the subset, `pretrained` or `scratch`, and `ctc` or `transducer`."""
    return _matching(FINETUNING, chosen)


def revised_values(chosen: Collection[str]) -> Values:
    return _matching(REVISIONS, chosen)


def _matching(table: dict[str, Values], chosen: Collection[str]) -> Values:
    values: Values = {}
    for condition, settings in table.items():
        if all(set(word.split("|")).intersection(chosen) for word in condition.split()):
            values |= settings
    return values
