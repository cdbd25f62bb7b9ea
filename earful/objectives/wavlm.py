"""WavLM (Chen et al., 2022): HuBERT with a gated position bias, on audio that others talk over."""

from dataclasses import dataclass

from earful.objectives.hubert import Hubert, HubertConfig


@dataclass(frozen=True)
class WavLmConfig(HubertConfig):
    """HuBERT"""


class WavLm(Hubert):
    """The encoder has the bias and the data workers do the mixing, so any objective can use either."""
