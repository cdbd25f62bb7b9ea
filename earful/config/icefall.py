"""icefall's flags that do nothing here. Commands written for it contain them, so they only get a warning."""

from dataclasses import dataclass
from typing import Any

from earful.batch import SAMPLE_RATE
from earful.settings import Settings, setting


def _idle(default: Any, lacking: str, **rules: Any) -> Any:
    return setting(default, "no effect", needs=(lacking, lambda settings: False), may_be_idle=True, **rules)


_SAMPLER = "lhotse's sampler, which the epoch plan replaces"
_OTHER_MASKS = "a kind of masking that Earful lacks"


@dataclass(frozen=True)
class IcefallOnly(Settings):
    """Accepted for icefall's sake"""

    untie_final_proj: bool = _idle(False, "several label sets")
    skip_nomask: bool = _idle(False, "a loss that is computed although its weight is 0")
    required_seq_len_multiple: int = _idle(2, "an encoder that pads its input")
    num_buckets: int = _idle(30, _SAMPLER)
    bucketing_sampler: bool = _idle(True, _SAMPLER)
    shuffle: bool = _idle(True, _SAMPLER)
    drop_last: bool = _idle(True, _SAMPLER)
    spec_aug_time_warp_factor: int = _idle(80, "time warping, which Earful lacks")
    mask_other: float = _idle(0.0, _OTHER_MASKS)
    mask_min_space: int = _idle(1, _OTHER_MASKS)
    mask_channel_other: float = _idle(0.0, _OTHER_MASKS)
    mask_channel_min_space: int = _idle(1, _OTHER_MASKS)
    # Any other value of these would ask for something that Earful does not do.
    mask_selection: str = _idle("static", _OTHER_MASKS, choices=("static",))
    mask_channel_selection: str = _idle("static", _OTHER_MASKS, choices=("static",))
    no_mask_overlap: bool = _idle(False, _OTHER_MASKS, at_most=0)
    no_mask_channel_overlap: bool = _idle(False, _OTHER_MASKS, at_most=0)
    sample_rate: int = _idle(
        SAMPLE_RATE, "a model for another rate", at_least=SAMPLE_RATE, at_most=SAMPLE_RATE
    )
