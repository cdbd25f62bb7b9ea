"""A model's settings, and the model that they or a checkpoint describe. It needs only torch and numpy."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Self

import torch
from torch import nn

from earful.batch import FRAME_RATE
from earful.config.components import COMPONENTS, Choices, from_checkpoint, make
from earful.errors import UserError
from earful.experiment.checkpoint import Checkpoint
from earful.models.adaptation import AdaptationConfig, adapt
from earful.models.backbone import Backbone, BackboneConfig
from earful.models.layer_stack import LayerStackConfig
from earful.models.output_adapter import AttentionAdapter, ConvAdapter, OutputAdapter
from earful.models.paired_frontend import PairedFrontend
from earful.objective import LabelledConfig, Objective
from earful.objectives.recognition.recogniser import Recogniser
from earful.optim.schedule import Schedule
from earful.settings import Settings, Tree, Values, refuse_idle
from earful.text.vocabulary import Vocabulary
from earful.training.step import OptimizerFactory


@dataclass(frozen=True)
class BackboneSettings(Tree):
    common: BackboneConfig
    frontend: Settings
    encoder: Settings

    @classmethod
    def from_values(cls, values: Values, typed: Collection[str] = ()) -> Self:
        parts = (COMPONENTS[kind][values[kind]].settings for kind in ("frontend", "encoder"))
        return cls(BackboneConfig.from_values(values, typed), *(p.from_values(values, typed) for p in parts))

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> Self:
        return from_checkpoint(cls.from_values, checkpoint)

    def build(self, adaptation: AdaptationConfig | None = None) -> Backbone:
        encoder = make(self.encoder)
        frontend = make(self.frontend, encoder.input_dim)
        if self.common.frame_rate != FRAME_RATE:
            frontend = PairedFrontend(frontend)
        backbone = Backbone(self.common, frontend, encoder, self._build_adapter())
        if adaptation and adaptation.freezes:
            adapt(backbone, adaptation)
        return backbone

    def _build_adapter(self) -> OutputAdapter | None:
        width = self.common.output_adapter_dim
        if not width:
            return None
        stack = self.encoder
        if not isinstance(stack, LayerStackConfig):
            refuse_idle("output_adapter_dim", "a Transformer or a Conformer")
        if convs := self.common.output_adapter_convs:
            return ConvAdapter(stack.encoder_embed_dim, width, convs, stack.activation_dropout)
        sizes = stack.encoder_attention_heads, stack.encoder_ffn_embed_dim
        return AttentionAdapter(stack.encoder_embed_dim, width, *sizes, stack.activation_dropout)


@dataclass(frozen=True)
class ModelSettings(Tree):
    """One of each kind of component."""

    choices: Choices
    backbone: BackboneSettings
    objective: Settings
    optimizer: Settings
    scheduler: Settings

    @classmethod
    def from_values(cls, values: Values, typed: Collection[str] = ()) -> Self:
        choices = Choices.from_values(values, typed)
        parts = (choices.section(kind) for kind in ("objective", "optimizer", "scheduler"))
        backbone = BackboneSettings.from_values(values | choices.to_values(), typed)
        return cls(choices, backbone, *(part.from_values(values, typed) for part in parts))

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> Self:
        return from_checkpoint(cls.from_values, checkpoint)

    @property
    def num_classes(self) -> int | None:
        return self.objective.num_classes if isinstance(self.objective, LabelledConfig) else None

    def with_classes(self, count: int) -> Self:
        """For labels of so many clusters. A number that was given stays."""
        if not isinstance(self.objective, LabelledConfig):
            return self
        return replace(self, objective=replace(self.objective, num_classes=self.num_classes or count))

    def build(
        self, vocabulary: Vocabulary | None = None, adaptation: AdaptationConfig | None = None
    ) -> Objective:
        return make(self.objective, self.backbone.build(adaptation), *([vocabulary] if vocabulary else []))

    def build_optimizer(self) -> OptimizerFactory:
        return partial(make, self.optimizer)

    def build_schedule(self) -> Schedule:
        return make(self.scheduler)


def load_backbone(checkpoint: Checkpoint, settings: BackboneSettings | None = None) -> Backbone:
    """`settings` stand in for the checkpoint's."""
    with torch.device("meta"):  # Drawing weights would be slow, and disturb the caller's random numbers.
        backbone = (settings or BackboneSettings.of(checkpoint)).build()
    _fill(backbone, checkpoint, "backbone.")
    return backbone


def load_recogniser(checkpoint: Checkpoint, path: Path) -> Recogniser:
    settings = ModelSettings.of(checkpoint)
    if not settings.choices.finetunes:
        raise UserError(
            f"{path} is pretrained only, and cannot recognise speech. Run `earful finetune` on it first."
        )
    with torch.device("meta"):
        recogniser = settings.build(Vocabulary.of_stored(checkpoint["data"]["vocabulary"]))
    assert isinstance(recogniser, Recogniser)
    _fill(recogniser, checkpoint)
    return recogniser


def _fill(model: nn.Module, checkpoint: Checkpoint, prefix: str = "") -> None:
    weights = {
        name.removeprefix(prefix): w for name, w in checkpoint["model"].items() if name.startswith(prefix)
    }
    model.load_state_dict({name: weight.float() for name, weight in weights.items()}, assign=True)
    model.eval()
