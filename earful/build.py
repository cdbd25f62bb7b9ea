"""The only place where names become classes. A new component is one line in a table."""

from dataclasses import dataclass
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import nn

from earful.config import Settings, Values, setting
from earful.data.vocabulary import Vocabulary
from earful.errors import UserError
from earful.models.backbone import Backbone, BackboneConfig
from earful.models.conv_frontend import ConvFrontend, ConvFrontendConfig
from earful.models.fbank_frontend import FbankFrontend, FbankFrontendConfig
from earful.models.transformer import Transformer, TransformerConfig
from earful.models.zipformer.config import ZipformerConfig
from earful.models.zipformer.encoder import Zipformer
from earful.objective import Objective
from earful.objectives.recogniser import Recogniser
from earful.optim.adamw import AdamWConfig, adamw
from earful.optim.scaled_adam import ScaledAdam, ScaledAdamConfig
from earful.optim.schedule import Eden, LinearSchedule, Schedule, ThreeStageSchedule
from earful.presets import PRESETS
from earful.progress import Clock
from earful.training.checkpoint import Checkpoint
from earful.training.step import OptimizerFactory

RECOGNITION = "recognition"  # The objective of fine-tuning.
Component = tuple[type[Settings], Any]  # Its settings, and the callable that builds it from them.


def _objective(file: str, name: str) -> Component:
    """The class `name` of a file in objectives/, and its settings, which are called `name`Config."""
    module = import_module(f"earful.objectives.{file}")
    return getattr(module, f"{name}Config"), getattr(module, name)


# flag -> name -> component
COMPONENTS: dict[str, dict[str, Component]] = {
    "frontend": {"conv": (ConvFrontendConfig, ConvFrontend), "fbank": (FbankFrontendConfig, FbankFrontend)},
    "encoder": {"transformer": (TransformerConfig, Transformer), "zipformer": (ZipformerConfig, Zipformer)},
    "objective": {
        "hubert": _objective("hubert", "Hubert"),
        "wav2vec2": _objective("wav2vec2", "Wav2Vec2"),
        RECOGNITION: _objective("recogniser", "Recogniser"),
    },
    "optimizer": {"adamw": (AdamWConfig, adamw), "scaled-adam": (ScaledAdamConfig, ScaledAdam)},
    "scheduler": {
        "linear": (LinearSchedule, lambda schedule: schedule),
        "eden": (Eden, lambda schedule: schedule),
        "three-stage": (ThreeStageSchedule, lambda schedule: schedule),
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
        "by default scaled-adam to pretrain a Zipformer or with --base-lr, else adamw",
        choices=tuple(COMPONENTS["optimizer"]),
        architecture=True,
    )
    scheduler: str = setting(
        "linear",
        "by default eden with scaled-adam, else linear or, to fine-tune, three-stage",
        choices=tuple(COMPONENTS["scheduler"]),
    )


def choose(given: Values) -> Values:
    """The choices, with the optimiser and the schedule that go with the other flags."""
    finetuning = given.get("objective") == RECOGNITION
    # icefall trains both encoders with ScaledAdam, and --base-lr is how its users ask for that.
    scaled = "base_lr" in given or (given.get("encoder") == "zipformer" and not finetuning)
    optimizer = given.get("optimizer", "scaled-adam" if scaled else "adamw")
    scheduler = "eden" if optimizer == "scaled-adam" else "three-stage" if finetuning else "linear"
    return Choices.from_values({"optimizer": optimizer, "scheduler": scheduler} | given).to_values()


def section_of(kind: str, values: Values) -> type[Settings]:
    return COMPONENTS[kind][values[kind]][0]


def _build(kind: str, values: Values, *arguments: Any) -> Any:
    section, make = COMPONENTS[kind][values[kind]]
    return make(section.from_values(values), *arguments)


def build_backbone(values: Values) -> Backbone:
    clock = Clock()
    encoder = _build("encoder", values, clock)
    frontend = _build("frontend", values, clock, encoder.input_dim)
    return Backbone(BackboneConfig.from_values(values), frontend, encoder, clock)


def build_objective(values: Values, vocabulary: Vocabulary | None = None) -> Objective:
    return _build("objective", values, build_backbone(values), *([vocabulary] if vocabulary else []))


def build_optimizer(values: Values) -> OptimizerFactory:
    return partial(_build, "optimizer", values)


def build_schedule(values: Values) -> Schedule:
    return _build("scheduler", values)


def load_backbone(checkpoint: Checkpoint, changes: Values | None = None) -> Backbone:
    with torch.device("meta"):  # Drawing weights would be slow, and disturb the caller's random numbers.
        backbone = build_backbone(checkpoint["settings"] | (changes or {}))
    _fill(backbone, checkpoint, "backbone.")
    return backbone


def load_recogniser(checkpoint: Checkpoint, path: Path) -> Recogniser:
    if checkpoint["settings"]["objective"] != RECOGNITION:
        raise UserError(
            f"{path} is pretrained only, and cannot recognise speech. Run `earful finetune` on it first."
        )
    stored = checkpoint["data"]["vocabulary"]
    with torch.device("meta"):
        recogniser = build_objective(
            checkpoint["settings"], Vocabulary(stored["tokens"], stored["bpe_model"])
        )
    assert isinstance(recogniser, Recogniser)
    _fill(recogniser, checkpoint)
    return recogniser


def _fill(model: nn.Module, checkpoint: Checkpoint, prefix: str = "") -> None:
    weights = {
        name.removeprefix(prefix): w for name, w in checkpoint["model"].items() if name.startswith(prefix)
    }
    model.load_state_dict({name: weight.float() for name, weight in weights.items()}, assign=True)
    model.eval()
