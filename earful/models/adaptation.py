"""Training only a part of a large pretrained model."""

from dataclasses import dataclass

from torch import nn

from earful.errors import UserError
from earful.layers.linear import LoraLinear
from earful.models.backbone import Backbone
from earful.models.layer_stack import LayerStack
from earful.models.transformer.encoder import LayerAdapter
from earful.settings import Settings, setting

_WITH_SOURCE = (
    "--init-from or --pretrained-dir",
    lambda settings: settings.init_from or getattr(settings, "pretrained_dir", None),
)


@dataclass(frozen=True)
class AdaptationConfig(Settings):
    """Training a part of the model"""

    keep_layers: int | None = setting(
        None, "drop the layers above this one; none: keep all", at_least=1, needs=_WITH_SOURCE
    )
    freeze_layers: int = setting(
        0,
        "freeze so many bottom layers, and all below them",
        at_least=0,
        architecture=True,
        needs=_WITH_SOURCE,
    )
    lora_rank: int = setting(
        0,
        "freeze the backbone, and train updates of this rank to its layers' linear maps; 0 is off",
        at_least=0,
        architecture=True,
        needs=_WITH_SOURCE,
    )
    adapters_only: bool = setting(
        False, "freeze the backbone, but for its layers' adapters", architecture=True, needs=_WITH_SOURCE
    )

    def check(self) -> None:
        if self.lora_rank and self.adapters_only:
            raise UserError("--lora-rank and --adapters-only each choose what is trained. Give one of them.")

    @property
    def freezes(self) -> bool:
        return bool(self.freeze_layers or self.lora_rank or self.adapters_only)


def adapt(backbone: Backbone, config: AdaptationConfig) -> None:
    """Freeze the backbone's weights, but for those that `config` trains. An output adapter always trains."""
    encoder = backbone.encoder
    if not isinstance(encoder, LayerStack):
        raise UserError(
            "--freeze-layers, --lora-rank and --adapters-only need a Transformer or a Conformer, and "
            f"this is a {type(encoder).__name__}. Leave them out."
        )
    trained = encoder.layers[config.freeze_layers :]
    if config.freeze_layers > encoder.num_layers or (
        not trained and (config.lora_rank or config.adapters_only)
    ):
        raise UserError(
            f"--freeze-layers {config.freeze_layers} is too many for a model of {encoder.num_layers} layers."
        )
    backbone.requires_grad_(False)
    encoder.frozen_layers = config.freeze_layers
    if backbone.adapter:
        backbone.adapter.requires_grad_(True)
    if config.lora_rank:
        _add_lora(trained, config.lora_rank)
    elif config.adapters_only:
        _unfreeze_adapters(trained)
    else:
        trained.requires_grad_(True)


def _add_lora(layers: nn.Module, rank: int) -> None:
    for name, module in list(layers.named_modules()):
        if isinstance(module, nn.Linear) and rank < min(module.weight.shape):
            layers.set_submodule(name, LoraLinear(module, rank))
    if not any(parameter.requires_grad for parameter in layers.parameters()):
        raise UserError(f"--lora-rank {rank} is not below the model's width. Lower it, or leave it out.")


def _unfreeze_adapters(layers: nn.Module) -> None:
    adapters = [module for module in layers.modules() if isinstance(module, LayerAdapter)]
    if not adapters:
        raise UserError(
            "--adapters-only 1 needs a Transformer with adapters. --adapter-dim 16 adds new ones."
        )
    for adapter in adapters:
        adapter.requires_grad_(True)
