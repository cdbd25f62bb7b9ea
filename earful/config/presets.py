"""Defaults by size, whatever the objective. Base and large are the published settings.

An objective's own defaults are laid over these. What no entry sets keeps its dataclass's default.
"""

from earful.defaults import Default, when
from earful.models.conv_layout import standard_layout

_WARMED_UP = "linear|cosine|inverse-sqrt"
_EVERY_SIZE = (
    when("", normalize_eps=1e-7),  # transformers has no other, and quiet audio shows the difference.
    # Its output is normalised, and needs no restraint.
    when("fbank", feature_penalty=0.0, feature_grad_mult=1.0),
    when("scaled-adam", clip_norm=0.0),  # It clips by itself.
)
_NO_DROPOUT = when("", dropout_input=0.0, dropout=0.0, attention_dropout=0.0, encoder_layerdrop=0.0)
_FEW_CHECKPOINTS = (  # Each has gigabytes.
    when("", keep_last_epochs=5, keep_last_k=2),
    when("", keep_round_epochs=False).unless_typed("keep_last_epochs"),
)

PRESETS: dict[str, tuple[Default, ...]] = {
    # Minutes of audio on a laptop: for the sample and for tests.
    "tiny": (
        _NO_DROPOUT,
        when("", max_duration=16.0, min_keep_size=8000, max_sample_size=64_080),
        when("", feature_grad_mult=1.0, clip_norm=10.0, collapse_patience=500, average_period=10),
        when("conv", conv_feature_layers=standard_layout(32)),
        when("fbank", num_mel_bins=40, fbank_channels=(4, 8, 16)),
        when(
            "transformer",
            encoder_layers=2,
            encoder_embed_dim=96,
            encoder_ffn_embed_dim=256,
            encoder_attention_heads=4,
            conv_pos=32,
            conv_pos_groups=4,
        ),
        when(
            "zipformer",
            downsampling_factor=(1, 2),
            num_encoder_layers=(1,),
            encoder_dim=(64, 96),
            encoder_unmasked_dim=(64,),
            feedforward_dim=(128, 192),
            num_heads=(2,),
            query_head_dim=(16,),
            cnn_module_kernel=(15,),
        ),
        when("fbank|zipformer", ref_duration=1.0),
        when("adamw", lr=2e-3),
        when("eden", warmup_batches=100.0, lr_batches=500.0, lr_epochs=100.0, max_updates=600),
        when(_WARMED_UP, warmup_updates=100, total_updates=1500),
        when("linear|cosine", final_lr_factor=0.05),
        *_EVERY_SIZE,
    ),
    # Hours of audio on a CPU or one small GPU.
    "small": (
        _NO_DROPOUT,
        when("", max_duration=32.0, max_sample_size=64_080),
        when("", feature_grad_mult=1.0, clip_norm=10.0, collapse_patience=1000, average_period=20),
        when("conv", conv_feature_layers=standard_layout(64)),
        when("fbank", num_mel_bins=40, fbank_channels=(4, 8, 16), fbank_dropout=0.0),
        when(
            "transformer",
            encoder_layers=4,
            encoder_embed_dim=192,
            encoder_ffn_embed_dim=768,
            encoder_attention_heads=4,
            conv_pos=32,
            conv_pos_groups=8,
        ),
        when(
            "zipformer",
            downsampling_factor=(2, 4, 2),
            num_encoder_layers=(1,),
            encoder_dim=(96, 128, 96),
            encoder_unmasked_dim=(96,),
            feedforward_dim=(192, 256, 192),
            num_heads=(2,),
            query_head_dim=(16,),
            cnn_module_kernel=(15,),
        ),
        # Dropout that is shared over time, and skipped branches, are too much noise for so few clips.
        when("zipformer", regularisers=False, feedforward_dropout=0.0),
        when("fbank|zipformer", ref_duration=4.0),
        when("adamw", lr=1e-3),
        when("eden", warmup_batches=100.0, lr_batches=500.0, lr_epochs=20.0, max_updates=2500),
        when(_WARMED_UP, warmup_updates=200, total_updates=2500),
        when("linear|cosine", final_lr_factor=0.05),
        *_EVERY_SIZE,
    ),
    "base": (
        when("zipformer", max_duration=300.0, update_duration=4800.0),
        when("eden", num_epochs=100),
        *_FEW_CHECKPOINTS,
        *_EVERY_SIZE,
    ),
    "large": (
        _NO_DROPOUT,
        when("", do_normalize=True, feature_grad_mult=1.0),
        when("conv", extractor_mode="layer_norm"),
        when(
            "transformer",
            encoder_layers=24,
            encoder_embed_dim=1024,
            encoder_ffn_embed_dim=4096,
            encoder_attention_heads=16,
            layer_norm_first=True,
        ),
        # No large Zipformer is published for pretraining. This one is about the large Transformer's size.
        when(
            "zipformer",
            num_encoder_layers=(2, 2, 4, 5, 4, 2),
            encoder_dim=(256, 512, 768, 1024, 768, 512),
            encoder_unmasked_dim=(256, 256, 384, 384, 384, 256),
            feedforward_dim=(768, 1024, 2048, 3072, 2048, 1024),
        ),
        when("eden", num_epochs=100),
        *_FEW_CHECKPOINTS,
        *_EVERY_SIZE,
    ),
}
FULL_SIZE = ("base", "large")
