"""The only place where names become classes. A new component is one line in a table."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import Any, NamedTuple

from earful.config.presets import PRESETS
from earful.models.conv_frontend import ConvFrontend, ConvFrontendConfig
from earful.models.fbank_frontend import FbankFrontend, FbankFrontendConfig
from earful.models.transformer.encoder import Transformer, TransformerConfig
from earful.models.zipformer.config import ZipformerConfig
from earful.models.zipformer.encoder import Zipformer
from earful.objective import Objective
from earful.optim.adamw import AdamWConfig, adamw
from earful.optim.scaled_adam import ScaledAdam, ScaledAdamConfig
from earful.optim.schedule import (
    CosineSchedule,
    Eden,
    InverseSqrtSchedule,
    LinearSchedule,
    ThreeStageSchedule,
)
from earful.settings import Settings, setting

RECOGNITION = "recognition"  # The objective of fine-tuning.


class Component(NamedTuple):
    settings: type[Settings]
    make: Callable[..., Any] = lambda settings: settings  # A schedule is its settings.


def _objective(file: str, name: str) -> Component:
    """The class `name` of a file in objectives/, and its settings, which are called `name`Config."""
    module = import_module(f"earful.objectives.{file}")
    return Component(getattr(module, f"{name}Config"), getattr(module, name))


# flag -> name -> component
COMPONENTS: dict[str, dict[str, Component]] = {
    "frontend": {
        "conv": Component(ConvFrontendConfig, ConvFrontend),
        "fbank": Component(FbankFrontendConfig, FbankFrontend),
    },
    "encoder": {
        "transformer": Component(TransformerConfig, Transformer),
        "zipformer": Component(ZipformerConfig, Zipformer),
    },
    "objective": {
        "hubert": _objective("hubert", "Hubert"),
        "wav2vec2": _objective("wav2vec2", "Wav2Vec2"),
        "wavlm": _objective("wavlm", "WavLm"),
        "bestrq": _objective("bestrq", "BestRq"),
        "data2vec2": _objective("data2vec2", "Data2Vec2"),
        "dinosr": _objective("dinosr", "DinoSr"),
        RECOGNITION: _objective("recognition.recogniser", "Recogniser"),
    },
    "optimizer": {
        "adamw": Component(AdamWConfig, adamw),
        "scaled-adam": Component(ScaledAdamConfig, ScaledAdam),
    },
    "scheduler": {
        "linear": Component(LinearSchedule),
        "eden": Component(Eden),
        "three-stage": Component(ThreeStageSchedule),
        "cosine": Component(CosineSchedule),
        "inverse-sqrt": Component(InverseSqrtSchedule),
    },
}


@dataclass(frozen=True)
class Choices(Settings):
    """What to train"""

    preset: str = setting("base", "the defaults of all other flags", choices=tuple(PRESETS))
    objective: str = setting("hubert", "the loss", choices=tuple(COMPONENTS["objective"]), architecture=True)
    encoder: str = setting(
        "transformer", "the encoder", choices=tuple(COMPONENTS["encoder"]), architecture=True
    )
    frontend: str = setting(
        "conv", "from audio to frames", choices=tuple(COMPONENTS["frontend"]), architecture=True
    )
    optimizer: str = setting(
        "adamw",
        "by default scaled-adam to pretrain a Zipformer or with --base-lr, else adamw or the preset's",
        choices=tuple(COMPONENTS["optimizer"]),
        architecture=True,
    )
    scheduler: str = setting(
        "linear",
        "by default eden with scaled-adam, else linear or the published one; to fine-tune, three-stage",
        choices=tuple(COMPONENTS["scheduler"]),
    )

    @property
    def finetunes(self) -> bool:
        return self.objective == RECOGNITION

    def section(self, kind: str) -> type[Settings]:
        return COMPONENTS[kind][getattr(self, kind)].settings


def objective_class(name: str) -> type[Objective]:
    made = COMPONENTS["objective"][name].make
    assert isinstance(made, type) and issubclass(made, Objective)
    return made


def make(settings: Settings, *arguments: object) -> Any:
    """The component that these settings belong to."""
    components = (component for table in COMPONENTS.values() for component in table.values())
    return next(each for each in components if each.settings is type(settings)).make(settings, *arguments)
