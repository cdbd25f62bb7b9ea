"""Every setting of a training run, as one tree. Each part of the run is given its own branch."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from earful.config.components import COMPONENTS, Choices, from_checkpoint
from earful.config.finetuning import FinetuningConfig
from earful.config.model import ModelSettings
from earful.data.augmentation import AugmentationConfig
from earful.data.balance import BalanceConfig
from earful.data.label_source import LabelSource
from earful.data.plan import CropConfig, PlanConfig
from earful.data.splits import SplitConfig
from earful.experiment.checkpoint import Checkpoint
from earful.experiment.folder import CheckpointConfig
from earful.experiment.health import HealthConfig
from earful.models.adaptation import AdaptationConfig
from earful.models.backbone import BackboneConfig
from earful.objectives.distill import DistillConfig
from earful.runtime.device import DeviceConfig
from earful.settings import AUTO, Settings, Tree, Values
from earful.training.probing import ProbingConfig
from earful.training.step import StepConfig
from earful.training.trainer import LoopConfig

Sections = list[type[Settings]]


@dataclass(frozen=True)
class RunConfig(Tree):
    model: ModelSettings
    loop: LoopConfig
    splits: SplitConfig
    labels: LabelSource | None  # A run has either these or `finetuning`.
    probing: ProbingConfig | None  # Likewise.
    finetuning: FinetuningConfig | None
    adaptation: AdaptationConfig
    plan: PlanConfig
    balance: BalanceConfig
    augmentation: AugmentationConfig
    hardware: DeviceConfig
    step: StepConfig
    checkpoints: CheckpointConfig
    health: HealthConfig

    @classmethod
    def from_values(cls, values: Values, typed: Collection[str] = ()) -> Self:
        """The sizes that are `auto` get their nominal values. A `Job` settles them."""
        if values.get("max_duration") == AUTO:
            values = values | {"max_duration": values["nominal_max_duration"]}
        if values.get("accum_grad") == AUTO:
            values = values | {"accum_grad": 1}
        model = ModelSettings.from_values(values, typed)
        finetunes = model.choices.finetunes
        return cls(
            model=model,
            loop=LoopConfig.from_values(values, typed),
            splits=SplitConfig.from_values(values, typed),
            labels=None if finetunes else LabelSource.from_values(values, typed),
            probing=None if finetunes else ProbingConfig.from_values(values, typed),
            finetuning=FinetuningConfig.from_values(values, typed) if finetunes else None,
            adaptation=AdaptationConfig.from_values(values, typed),
            plan=(PlanConfig if finetunes else CropConfig).from_values(values, typed),
            balance=BalanceConfig.from_values(values, typed),
            augmentation=AugmentationConfig.from_values(values, typed),
            hardware=DeviceConfig.from_values(values, typed),
            step=StepConfig.from_values(values, typed),
            checkpoints=CheckpointConfig.from_values(values, typed),
            health=HealthConfig.from_values(values, typed),
        )

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> Self:
        return from_checkpoint(cls.from_values, checkpoint)

    @property
    def source(self) -> Path | None:
        """The model whose weights a new run begins with."""
        return self.checkpoints.init_from or (self.finetuning.pretrained_dir if self.finetuning else None)

    @property
    def teacher(self) -> Path | None:
        objective = self.model.objective
        return objective.teacher if isinstance(objective, DistillConfig) else None

    @property
    def audio_per_update(self) -> float:
        return self.loop.world_size * self.loop.accum_grad * self.plan.max_duration


def usual_folder(choices: Choices) -> Path:
    """The names that run.sh uses."""
    name = "finetune" if choices.finetunes else choices.objective
    if choices.encoder != "transformer":
        name = f"{choices.encoder}-{name}".removesuffix("-hubert")
    return Path(f"exp/{name}-{choices.frontend}".removesuffix("-conv"))


def sections(choices: Choices) -> Sections:
    """The classes of such a run's parts, in the order of the help."""
    own: Sections = (
        [FinetuningConfig, PlanConfig] if choices.finetunes else [LabelSource, CropConfig, ProbingConfig]
    )
    own += [AdaptationConfig, BalanceConfig, AugmentationConfig]
    common: Sections = [DeviceConfig, StepConfig, CheckpointConfig, HealthConfig, BackboneConfig]
    return [Choices, LoopConfig, SplitConfig, *own, *common, *map(choices.section, COMPONENTS)]


def component_sections() -> Sections:
    return [component.settings for table in COMPONENTS.values() for component in table.values()]


COMMON_SECTIONS = [
    each for each in [*sections(Choices()), FinetuningConfig] if each not in component_sections()
]


def all_sections() -> Sections:
    return [*COMMON_SECTIONS, *component_sections()]
