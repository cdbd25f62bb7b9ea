"""What a fine-tuning run starts from, and the defaults that suit that.

Conditions here may also name the amount of transcribed audio, `pretrained` or `scratch`, `ctc` or
`transducer`, and `recogniser` if the source's head is kept.
"""

from dataclasses import dataclass
from pathlib import Path

from earful.defaults import when
from earful.settings import setting
from earful.text.rule import TextConfig

_OPTIMISER_FLAGS = "optimizer scheduler lr adam_betas adam_eps weight_decay base_lr"


@dataclass(frozen=True)
class FinetuningConfig(TextConfig):
    """Fine-tuning"""

    pretrained_dir: Path | None = setting(
        None, "the checkpoint, experiment folder or importable model to fine-tune; none: train from scratch"
    )
    bpe_model: Path | None = setting(
        None, "a sentencepiece model; none: the tokens of a recogniser that is fine-tuned, or else characters"
    )
    new_head: bool = setting(
        False,
        "give a recogniser that is fine-tuned a new head and vocabulary",
        needs=("--pretrained-dir", lambda settings: settings.pretrained_dir or settings.init_from),
    )
    speed_factors: tuple[float, ...] = setting(
        (), "each training cut is played at one of these speeds, as in 0.9,1,1.1", at_least=0.5, at_most=2
    )
    enable_spec_aug: bool | None = setting(
        None, "as in icefall: 0 turns the time and channel masks off, and 1 on; none: the preset's"
    )
    subset: str | None = setting(
        None,
        "the published settings for this much transcribed audio, and that part of LibriSpeech if it is "
        "there; none: the settings that suit the transcribed hours",
        choices=("1h", "10h", "100h"),
        needs=(
            "the base or large preset, or neither --train-cuts nor --full-libri 1",
            lambda settings: (
                settings.preset in ("base", "large") or not (settings.train_cuts or settings.full_libri)
            ),
        ),
    )


DEFAULTS = (
    when("", dropout_input=0.0, dropout=0.0, attention_dropout=0.0, activation_dropout=0.1),
    when("", clip_norm=0.0, adam_eps=1e-8, weight_decay=0.0),
    when("", min_keep_size=1600, full_libri=False, collapse_patience=0),
    when("transducer", use_transducer=True, use_ctc=False),
    # wav2vec 2.0's published settings for Base, and then where Large's differ.
    when("base|large", max_duration=200.0, update_duration=1600.0, base_lr=0.001),
    when("base|large", mask_prob=0.65, mask_channel_prob=0.5, mask_channel_length=64),
    when("base|large", encoder_layerdrop=0.1, feature_grad_mult=0.0, num_epochs=None),
    when("base|large 10min|1h", total_updates=13_000, max_updates=13_000, mask_channel_prob=0.25),
    when("base|large 10h", total_updates=20_000, max_updates=20_000, encoder_layerdrop=0.05),
    when("base|large 10min|1h|10h", lr=5e-5),
    when("base|large 100h|1000h", total_updates=80_000, max_updates=80_000, lr=3e-5),
    when("large 10min|10h", lr=1e-4),
    when("large 1h", lr=3e-4),
    when("large 1h|10h", mask_prob=0.75, mask_channel_prob=0.25, encoder_layerdrop=0.1),
    when("large 100h|1000h", max_duration=80.0, mask_prob=0.5, freeze_finetune_updates=10_000),
    # So many epochs of so little audio may well be fewer updates than that.
    when("base|large 10min|1h|10h", freeze_finetune_updates=10_000).unless_typed("num_epochs"),
    # As Omnilingual ASR goes on from its CTC models. A head that is trained needs no time alone.
    when("base|large recogniser", lr=1e-5, total_updates=5000, max_updates=5000, freeze_finetune_updates=0),
    when("base|large", keep_last_epochs=16),  # Enough for icefall's --avg 15.
    # An epoch of the smaller subsets is only a few updates.
    when("base|large 10min|1h", epoch_interval=100).unless_typed("num_epochs"),
    when("base|large 10h", epoch_interval=20).unless_typed("num_epochs"),
    when("base|large eden pretrained", lr_batches=100_000.0, lr_epochs=100.0, warmup_batches=0.0),
    when("base|large scratch", feature_grad_mult=1.0, freeze_finetune_updates=0, lr=3e-4, base_lr=0.045),
    when(
        "three-stage|linear|cosine|inverse-sqrt", max_updates=None
    ),  # These schedules have an end of their own.
    when("tiny|small", mask_prob=0.1, mask_length=5, total_updates=3000, base_lr=0.02, clip_norm=10.0),
    when("tiny", lr=3e-3, joiner_dim=128, mask_prob=0.0, activation_dropout=0.0, fbank_dropout=0.0),
    when("small", lr=1e-3, joiner_dim=256, max_duration=40.0),
    # A head that learns first, and fast, finds the alignment before the encoder forgets what it knew.
    when("small pretrained adamw ctc", freeze_finetune_updates=60, lr_mult=("ctc=10",)),
    when("small pretrained adamw ctc zipformer fbank", lr=2e-3, mask_prob=0.3, mask_length=4),
    # Masks keep it emitting blanks for longer, and at a higher rate it may never stop.
    when("small scratch transformer", lr=3e-4),
    when("small scratch transformer", mask_prob=0.0).unless_typed("mask_length"),
    # The best of the trials in docs/results.md.
    when("small scratch zipformer fbank", optimizer="scaled-adam", scheduler="three-stage").unless_typed(
        *_OPTIMISER_FLAGS.split()
    ),
    when(
        "small scratch zipformer fbank scaled-adam three-stage", base_lr=0.06, mask_prob=0.15, mask_length=4
    ),
)
