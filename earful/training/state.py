"""Everything that changes during a run, and so everything that a checkpoint must hold."""

from dataclasses import asdict, dataclass, field
from typing import Any

from earful.experiment.checkpoint import Checkpoint
from earful.progress import Progress
from earful.training.average import ModelAverage
from earful.training.loss_scale import LossScale
from earful.training.step import Stepper


@dataclass
class RunState:
    stepper: Stepper
    average: ModelAverage
    header: Checkpoint  # The entries that describe the run, and are the same in all its checkpoints.
    plan_length: int  # Micro-batches per epoch.
    progress: Progress = Progress()
    best_valid_loss: float | None = None
    awaiting_validation: list[str] | None = None  # The names that this state gets once it is validated.
    health: dict[str, Any] = field(default_factory=dict)  # What the health checks remember.
    probed: dict[str, Any] = field(default_factory=dict)  # The probes' sample, latest update and best merit.

    def to_checkpoint(self) -> Checkpoint:
        stepper = self.stepper
        return {
            "model": stepper.objective.state_dict(),
            **self.header,
            "progress": asdict(self.progress),
            "plan_length": self.plan_length,
            # By name and without hyperparameters, so that --lr and --lr-mult may change on a resume.
            "optimizer": {name: stepper.optimizer.state.get(p, {}) for name, p in stepper.parameters.items()},
            "loss_scale": asdict(stepper.loss_scale) if stepper.loss_scale else None,
            "model_avg": self.average.weights,
            "model_avg_samples": self.average.samples,
            "best_valid_loss": self.best_valid_loss,
            "awaiting_validation": self.awaiting_validation,
            "health": self.health,
            "probed": self.probed,
        }

    def checkpoint_bytes(self) -> int:
        """About: the weights, the optimiser's two moments, and the average."""
        weights, trained = self.stepper.objective.state_dict().values(), self.stepper.parameters.values()
        moments = 2 * sum(parameter.nbytes for parameter in trained)
        return moments + (1 + bool(self.average.period)) * sum(weight.nbytes for weight in weights)

    def restore(self, checkpoint: Checkpoint) -> None:
        stepper = self.stepper
        stepper.objective.load_state_dict(checkpoint["model"])
        optimizer = stepper.optimizer.state_dict()
        optimizer["state"] = {
            index: checkpoint["optimizer"][name]
            for group in optimizer["param_groups"]
            for index, name in zip(group["params"], group["param_names"], strict=True)
            if checkpoint["optimizer"].get(name)
        }
        stepper.optimizer.load_state_dict(optimizer)
        if stepper.loss_scale and checkpoint["loss_scale"]:
            stepper.loss_scale = LossScale(**checkpoint["loss_scale"])
        self.average.weights, self.average.samples = checkpoint["model_avg"], checkpoint["model_avg_samples"]
        self.best_valid_loss = checkpoint["best_valid_loss"]
        self.awaiting_validation = checkpoint["awaiting_validation"]
        self.health, self.probed = checkpoint["health"], checkpoint.get("probed", {})
        # Another --max-duration makes another plan. Go on from the same share of the epoch.
        batches = checkpoint["progress"]["batches"] * self.plan_length // checkpoint["plan_length"]
        self.progress = Progress(**checkpoint["progress"] | {"batches": batches})
