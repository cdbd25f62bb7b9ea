"""What each stage trains, and for how long, from the model, the hours and the device."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import NamedTuple

import torch

from earful.batch import SAMPLE_RATE
from earful.config.components import FULL_SIZE, RECOGNITION, objective_class
from earful.config.model import ModelSettings
from earful.config.run import RunConfig
from earful.data.cuts import describe_duration, read_cuts
from earful.data.plan import PlanConfig, plan_epoch
from earful.errors import UserError
from earful.evaluation.sample import LEAST_TRANSCRIBED, Sample
from earful.experiment.folder import CheckpointConfig, Experiment
from earful.experiment.quality import PROBE, read_probe
from earful.interop.sources import open_model, pretrained_with
from earful.models.adaptation import AdaptationConfig
from earful.models.layer_stack import LayerStackConfig
from earful.settings import Values, same
from earful.tasks.resolution import resolve
from earful.training.probing import SAMPLE_SECONDS
from local.adaptation.cost import Cost
from local.adaptation.splits import Splits, first_hours, transcribed
from local.plan import STAGES

_MORE_AUDIO = 5  # Pretraining goes on if there is so many times more audio than is transcribed.
_CONTINUED_UPDATE, _PER_RANK = 600, 75  # Seconds of audio. The presets' updates are for thousands of hours.

# Shares of a GPU's memory for weights, gradients and AdamW's moments, which take 16 bytes a parameter.
_RECOMPUTE_ABOVE, _LORA_ABOVE = 0.3, 0.6
_LORA_RANK = 16

# Floating-point operations that a CPU is given. Two cores do 250e12 in about an hour.
_FOR_A_RUN, _FOR_FROZEN_LAYERS = 250e12, 600e12
_SHORTEST_UPDATE, _LONGEST_UPDATE = 20, 200  # Seconds of audio on a CPU. It must hold the longest cut.
_EPOCHS, _MOST_EPOCHS = 30, 100  # On a CPU
_FEWEST_UPDATES, _MOST_UPDATES = 1500, 20_000
_VALIDATIONS = 10
_TOP_LAYERS = 2  # Of a recogniser, which a CPU trains.
_USUAL_BEST_DEPTH = 0.6  # Where there is no probe.
_HEAD_COST = 0.2e9  # Of the heads, an output adapter and the work around them, for a second of audio.
_MEASURING_COST = 1e12  # Of the probe's measures of one layer.

_FROZEN, _TOP = STAGES.tables["frozen"], STAGES.tables["top_layers"]
_PLANNED = [*AdaptationConfig.rules(), *_FROZEN.values, *_TOP.values, "checkpoint_activations"]
_PLANNED += ["update_duration", "total_updates", "epoch_interval", "log_interval"]


class Stage(NamedTuple):
    values: Values  # Its flags.
    text: str
    operations: float


@dataclass
class Planner:
    source: Path
    folders: dict[str, Path]  # Of the runs, by their stage's name.
    splits: Splits
    data_dir: Path
    device: torch.device
    world_size: int
    objective: str | None
    users_settings: Collection[str]  # The names of those that the user gives to a stage.

    def __post_init__(self) -> None:
        checkpoint = open_model(self.source, verify=False)
        self.model = ModelSettings.of(checkpoint)
        self.pretrained_with = pretrained_with(checkpoint)
        self.is_recogniser = "vocabulary" in checkpoint["data"] and self.model.choices.finetunes
        self.is_large = self.model.choices.preset in FULL_SIZE  # The other presets suit a CPU as they are.
        self.cost = Cost.of(self.model.backbone)
        self.audio = read_cuts(self.splits.train).seconds
        self.train = transcribed(self.splits.train)
        self.dev = read_cuts([self.splits.dev])

    @cached_property
    def probe(self) -> Stage | None:
        """On dev, or else on training cuts, if either allows a CER. A recogniser has its WER instead."""
        if self.is_recogniser:
            return None
        durations = [SAMPLE_SECONDS] if self.device.type == "cuda" else [LEAST_TRANSCRIBED, SAMPLE_SECONDS]
        for manifests, seconds in product(([self.splits.dev], self.splits.train), durations):
            cuts = transcribed(manifests)
            if cuts.seconds >= LEAST_TRANSCRIBED and Sample.of(cuts, {}, seconds).text_split:
                values = {"cuts": manifests, "probe_duration": seconds}
                cost = min(seconds, cuts.seconds) * self.cost.whole + _MEASURING_COST * self.cost.layers
                return Stage(values, f"Probe its {self.cost.layers} layers", cost)
        return None

    @cached_property
    def continued(self) -> Stage | str:
        """The stage, or why there is none."""
        values = self._data(self.splits.train) | {"objective": self._objective()}
        begun = self._begun("continued")
        if begun is not None:
            values |= begun
            if self.objective not in (None, begun["objective"]):
                raise UserError(
                    f"{self.folders['continued']} has begun with --objective {begun['objective']}. Give "
                    "that, or another --exp-dir."
                )
        elif self._begun("finetune") is not None:
            return "fine-tuning has begun without it"
        elif self.is_recogniser:
            return "the model is a recogniser, and would lose its head"
        elif self.audio < _MORE_AUDIO * self.train.seconds:
            return f"there is less than {_MORE_AUDIO} times as much audio as is transcribed"
        elif self.is_large and self.device.type == "cpu":
            return "it would take a CPU too long"
        elif self.is_large:
            values |= self._fitting_the_gpu()
            values["update_duration"] = max(_CONTINUED_UPDATE, _PER_RANK * self.world_size)
        run = self._run(values | {"init_from": self.source, "exp_dir": self.folders["continued"]})
        text = f"Continue pretraining with {values['objective']}, {self._describe(run, self.audio)}"
        return Stage(values, text, self._operations(run))

    @cached_property
    def finetune(self) -> Stage:
        begun = self._begun("finetune")
        values = self._data(self.splits.train) | (self._finetuning_flags() if begun is None else begun)
        run = self._finetuning_run(values)
        seconds = self.train.seconds
        operations = self._operations(run)
        if frozen := run.adaptation.freeze_layers:
            once = self.cost.up_to[frozen - 1]
            if run.loop.update_duration is None:  # As on a CPU.
                values |= self._data(first_hours(self.splits.train, _FOR_FROZEN_LAYERS / once, self.data_dir))
            seconds = transcribed(values["train_cuts"]).seconds
            operations += once * (seconds + self.dev.seconds)
        text = f"Fine-tune {self._describe(run, seconds)}"
        if isinstance(self.continued, Stage):
            text += ", from both models, and keep the one that does better on dev"
            operations *= 2
        return Stage(values, text, operations)

    @property
    def decode(self) -> Stage:
        kept = self.finetune.values.get("keep_layers") or self.cost.layers
        seconds = self.dev.seconds + sum(read_cuts([manifest]).seconds for manifest in self.splits.scored)
        return Stage({}, "Decode, without and with a language model", seconds * self.cost.up_to[kept - 1])

    def _objective(self) -> str:
        """BEST-RQ stands in for an objective that needs labels."""
        if self.objective and objective_class(self.objective).needs.labels:
            raise UserError(
                f"--init-from makes no labels, which --objective {self.objective} needs. Try bestrq."
            )
        own = self.objective or self.pretrained_with
        return own if own and not objective_class(own).needs.labels else "bestrq"

    def _finetuning_flags(self) -> Values:
        chosen_by_user = any(name in self.users_settings for name in AdaptationConfig.rules())
        if chosen_by_user or not self.is_large:
            return {}
        has_adapters = bool(getattr(self.model.backbone.encoder, "adapter_dim", 0))
        adapters = {"adapters_only": True} if has_adapters else {}
        if self.device.type == "cuda":
            return self._fitting_the_gpu(may_add_lora=not adapters) | adapters
        layers = self.cost.layers
        encoder = self.model.backbone.encoder
        can_freeze = isinstance(encoder, LayerStackConfig) and not getattr(encoder, "causal", False)
        if not can_freeze:
            return self._sized_for_a_cpu({})
        if self.is_recogniser:
            frozen = {"freeze_layers": max(1, layers - _TOP_LAYERS)}
            table = _TOP.values_for(["adapters"] if adapters else [])
            return self._sized_for_a_cpu(table | adapters | frozen)
        probe = read_probe(self.folders["source"] / PROBE)
        best = (probe and probe["best_layer"]) or math.ceil(_USUAL_BEST_DEPTH * layers)
        kept = {"keep_layers": best} if best < layers else {}
        table = _FROZEN.values
        if self.model.backbone.common.output_adapter_dim:  # It has one of its own.
            table = {name: value for name, value in table.items() if not name.startswith("output_adapter")}
        return self._sized_for_a_cpu(table | kept | {"freeze_layers": best})

    def _fitting_the_gpu(self, may_add_lora: bool = True) -> Values:
        if not isinstance(self.model.backbone.encoder, LayerStackConfig):
            return {}
        share = 16 * self.cost.parameters / torch.cuda.get_device_properties(self.device).total_memory
        values: Values = {"checkpoint_activations": True} if share > _RECOMPUTE_ABOVE else {}
        return values | {"lora_rank": _LORA_RANK} if may_add_lora and share > _LORA_ABOVE else values

    def _sized_for_a_cpu(self, values: Values) -> Values:
        """Many small updates, since a CPU gains nothing from large ones."""
        longest = math.ceil(max(self.train.samples.max(), self.dev.samples.max()) / SAMPLE_RATE)
        seconds = min(max(longest, _SHORTEST_UPDATE), _LONGEST_UPDATE)
        values = values | {"max_duration": float(seconds), "accum_grad": 1, "update_duration": None}
        lengths = self.train.samples.clip(max=seconds * SAMPLE_RATE)
        per_epoch = len(plan_epoch(lengths, PlanConfig(seconds), 0, 0))
        wanted = min(max(_EPOCHS * per_epoch, _FEWEST_UPDATES), _MOST_EPOCHS * per_epoch, _MOST_UPDATES)
        trial = self._finetuning_run(values | {"total_updates": wanted})
        updates = math.ceil(wanted * min(1, _FOR_A_RUN / self._operations(trial)))
        interval = max(1, updates // per_epoch // _VALIDATIONS)
        return values | {"total_updates": updates, "epoch_interval": interval, "log_interval": 200}

    def _begun(self, stage: str) -> Values | None:
        """The plan's flags for a run that has begun, which goes on as it began, also on another device."""
        checkpoint = Experiment(self.folders[stage], CheckpointConfig()).peek()
        if not checkpoint:
            return None
        stored = checkpoint["settings"]
        usual = checkpoint["defaults"]["settings"]
        planned = [*_PLANNED, *(("max_duration", "accum_grad") if stored["update_duration"] is None else ())]
        values = {
            name: stored[name] for name in planned if name in stored and not same(stored[name], usual[name])
        }
        return values | {"objective": stored["objective"]} if stage == "continued" else values

    def _data(self, train: list[Path]) -> Values:
        return {"train_cuts": train, "valid_cuts": [self.splits.dev]}

    def _finetuning_run(self, values: Values) -> RunConfig:
        own = {"objective": RECOGNITION, "pretrained_dir": self.source, "exp_dir": self.folders["finetune"]}
        return self._run(self._data(self.splits.train) | values | own)

    def _run(self, values: Values) -> RunConfig:
        return resolve(values | {"world_size": self.world_size, "device": self.device.type}).run

    def _operations(self, run: RunConfig) -> float:
        """Of its updates. A backward pass costs twice the forward pass."""
        frozen = run.adaptation.freeze_layers
        kept = run.adaptation.keep_layers or self.cost.layers
        below = self.cost.up_to[frozen - 1] if frozen else 0
        trained = self.cost.up_to[kept - 1] - below + _HEAD_COST
        updates = _updates(run)
        backward = max(0, updates - run.step.freeze_finetune_updates)
        recomputed = getattr(run.model.backbone.encoder, "checkpoint_activations", False)
        return _audio_per_update(run) * trained * (updates + (2 + recomputed) * backward)

    def _describe(self, run: RunConfig, seconds: float) -> str:
        adaptation = run.adaptation
        kept = adaptation.keep_layers or self.cost.layers
        part = f"layers {adaptation.freeze_layers + 1} to {kept}"
        if adaptation.freeze_layers == kept:
            part = f"only a head, which reads layer {kept}"
        elif adaptation.lora_rank:
            part = f"LoRA of rank {adaptation.lora_rank} in {part}"
        elif adaptation.adapters_only:
            part = f"the adapters of {part}"
        settings = run.to_values()
        masked = settings["mask_prob"]
        rate = settings.get("lr") or settings["base_lr"]
        return (
            f"on {describe_duration(seconds)}: {part}, in {_updates(run):,} updates of up to "
            f"{_audio_per_update(run):,g} s, at a rate of {rate:g}, with --mask-prob {masked:g}"
        )


def _updates(run: RunConfig) -> int:
    return run.loop.max_updates or run.model.build_schedule().length or 0


def _audio_per_update(run: RunConfig) -> float:
    return run.loop.update_duration or run.audio_per_update
