"""Defaults for pretraining that goes on from a model. They are laid over the objective's.

At the rate of a run from scratch, a model forgets what it knew.
"""

from earful.defaults import when

CONTINUED = "continued"
CONTINUING = (
    when("", base_lr=0.0045),  # A tenth of ScaledAdam's usual rate.
    when("tiny|small", lr=2e-4),
    # San et al. (2024) warm up to 1e-4 for all of 10,000 updates on 70 h. This has their mean as its peak.
    when("base|large", lr=5e-5, total_updates=10_000, warmup_updates=1000),
    when("base|large 1000h", lr=1e-5, total_updates=100_000, warmup_updates=10_000),  # Bartelds et al. (2023)
    # An epoch of so little audio is only a few updates.
    when("base|large 10min|1h|10h adamw", epoch_interval=100).unless_typed("num_epochs"),
)
