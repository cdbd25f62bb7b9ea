"""WavLM (Chen et al., 2022): HuBERT with a gated position bias, on audio that others talk over."""

from dataclasses import dataclass

from earful.defaults import when
from earful.objectives.hubert import Hubert, HubertConfig


@dataclass(frozen=True)
class WavLmConfig(HubertConfig):
    """HuBERT"""


class WavLm(Hubert):
    """The encoder has the bias and the data workers do the mixing, so any objective can use either."""

    defaults = (
        *Hubert.defaults,
        when("", mix_prob=0.2, noise_prob=0.0),
        when("transformer", position_bias="gated"),  # A Zipformer has relative positions of its own.
        when("large linear", total_updates=700_000),
    )
