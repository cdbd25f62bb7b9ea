"""What defaults once were, for checkpoints that do not hold their own: those of commit e242c7c.

Such a run keeps each of these values that it has. When you change a default, enter the old one here.
"""

from earful.defaults import when

FORMER_DEFAULTS = (
    when("", compile=False, num_workers=2),
    when("base|large", keep_last_epochs=30, keep_last_k=5, keep_round_epochs=True),
    when("large recognition 1h|10h", lr=5e-5, mask_prob=0.65),
    when("large recognition 10h", mask_channel_prob=0.5, encoder_layerdrop=0.05),
    when("base|large recognition 1h|10h", freeze_finetune_updates=10_000),
    when("base|large recognition 1h", epoch_interval=100),
    when("base|large recognition 10h", epoch_interval=20),
    when("large hubert", max_sample_size=320_000),
    when("large recognition 100h", max_duration=200.0, mask_prob=0.65, freeze_finetune_updates=0),
    when("small zipformer fbank hubert", max_duration=32.0, max_sample_size=64_080),
    when("small zipformer fbank hubert eden", lr_batches=500.0, lr_epochs=20.0, max_updates=2500),
    when("small recognition", lr=1e-3, base_lr=0.02, mask_prob=0.1, mask_length=5),
    when("small recognition", freeze_finetune_updates=0, lr_mult=()),
)
