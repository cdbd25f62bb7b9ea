"""From the flags that were given to the value of every setting."""

import logging
from pathlib import Path
from types import SimpleNamespace

from earful.build import COMPONENTS, Choices, choose, section_of
from earful.config import Settings, Values, flag, spell
from earful.data.label_source import LabelSource
from earful.data.plan import PlanConfig
from earful.data.splits import SplitConfig
from earful.errors import UserError
from earful.models.backbone import BackboneConfig
from earful.presets import preset_values
from earful.pretraining.icefall import MAY_BE_IDLE, IcefallOnly
from earful.training.checkpoint import read_checkpoint
from earful.training.experiment import LAST, CheckpointConfig
from earful.training.health import HealthConfig
from earful.training.launch import outer_place
from earful.training.step import StepConfig
from earful.training.trainer import RunConfig

logger = logging.getLogger(__name__)

_COMMON = (
    RunConfig,
    SplitConfig,
    LabelSource,
    PlanConfig,
    StepConfig,
    CheckpointConfig,
    HealthConfig,
    BackboneConfig,
)


def all_sections() -> list[type[Settings]]:
    """Those of every component, chosen or not."""
    components = [section for table in COMPONENTS.values() for section, _ in table.values()]
    return [Choices, *_COMMON, *components, IcefallOnly]


def sections(values: Values) -> list[type[Settings]]:
    return [Choices, *_COMMON, *(section_of(kind, values) for kind in COMPONENTS), IcefallOnly]


def architecture_of(values: Values, parts: list[type[Settings]]) -> Values:
    return {
        name: values[name] for part in parts for name, rules in part.rules().items() if rules.architecture
    }


def defaults(given: Values) -> Values:
    """What the run would use, given only the choices among these flags."""
    choices = choose(given)
    preset = preset_values(choices["preset"], [choices[kind] for kind in COMPONENTS])
    return _complete(preset | choices | {"exp_dir": _usual_folder(choices)})


def resolve(given: Values) -> Values:
    """Flags override the preset. Refuses impossible values, and flags that would have no effect."""
    inherited = _backbone_architecture(given) if given.get("init_from") else {}
    default = defaults(inherited | given)
    if given.keys() & {"num_epochs", "max_updates"}:  # The user's limit replaces the preset's.
        default |= {"num_epochs": None, "max_updates": None}
    values = _complete(default | inherited | given | _world_size(given))
    for name, value in inherited.items():
        if values.get(name) != value:
            raise UserError(
                f"--init-from {given['init_from']} has {flag(name)} {spell(value)}, not "
                f"{spell(values.get(name))}. Leave the flag out: the architecture comes from the checkpoint."
            )
    _refuse_idle_flags(given, values)
    if (
        "use_fp16" in given
        and given.get("precision", "auto") != "auto"
        and values["use_fp16"] != (values["precision"] == "fp16")
    ):
        raise UserError(f"--use-fp16 contradicts --precision {given['precision']}. Give only one of them.")
    values["accum_grad"] = _accumulation(given, values)
    seconds, published = audio_per_update(values), default["update_duration"]
    if published and seconds < published / 4:
        logger.warning(
            "An update holds at most %g s of audio, where the published run has %g s. With so little the "
            "preset's learning rate may diverge or collapse: --update-duration %g restores it.",
            seconds,
            published,
            published,
        )
    return values


def audio_per_update(values: Values) -> float:
    return values["world_size"] * values["accum_grad"] * values["max_duration"]


def _usual_folder(choices: Values) -> str:
    """The names that run.sh uses."""
    name = (
        choices["objective"]
        if choices["encoder"] == "transformer"
        else f"{choices['encoder']}-{choices['objective']}"
    )
    return f"exp/{name.removesuffix('-hubert')}-{choices['frontend']}".removesuffix("-conv")


def _complete(values: Values) -> Values:
    return {
        name: value
        for part in sections(values)
        for name, value in part.from_values(values).to_values().items()
    }


def _backbone_architecture(given: Values) -> Values:
    checkpoint, own = Path(given["init_from"]), Path(given.get("exp_dir") or defaults(given)["exp_dir"], LAST)
    if own.exists() and not checkpoint.exists():  # A run that has begun no longer needs its source.
        checkpoint = own
    stored = read_checkpoint(checkpoint, verify=False)["settings"]
    parts: list[type[Settings]] = [
        BackboneConfig,
        section_of("frontend", stored),
        section_of("encoder", stored),
    ]
    return architecture_of(_complete(stored), parts) | {
        kind: stored[kind] for kind in ("frontend", "encoder")
    }


def _world_size(given: Values) -> Values:
    if (place := outer_place()) is None:
        return {}
    if given.get("world_size", place.size) != place.size:
        raise UserError(
            f"--world-size is {given['world_size']}, but the job has {place.size} processes. Leave it out."
        )
    return {"world_size": place.size}


def _refuse_idle_flags(given: Values, values: Values) -> None:
    needs = {name: rules.needs for part in sections(values) for name, rules in part.rules().items()}
    for name in given:
        if name not in needs:
            owners = (
                (kind, choice, part)
                for kind, table in COMPONENTS.items()
                for choice, (part, _) in table.items()
            )
            lacking = " or ".join(
                f"{flag(kind)} {choice}" for kind, choice, part in owners if name in part.rules()
            )
        elif (need := needs[name]) and not need[1](SimpleNamespace(**values)):
            lacking = need[0]
        else:
            continue
        if name not in MAY_BE_IDLE:
            raise UserError(f"{flag(name)} has no effect in this run: it needs {lacking}. Leave it out.")
        logger.warning("%s has no effect in this run: it needs %s.", flag(name), lacking)


def _accumulation(given: Values, values: Values) -> int:
    if "accum_grad" in given and given.get("update_duration"):
        raise UserError("--update-duration sets --accum-grad. Give only one of them.")
    if "accum_grad" in given or not values["update_duration"]:
        return values["accum_grad"]
    wanted, per_round = values["update_duration"], values["world_size"] * values["max_duration"]
    accum = max(1, round(wanted / per_round))
    if abs(accum * per_round - wanted) > 0.1 * wanted:
        logger.warning(
            "An update holds up to %g s of audio, not the %g s of --update-duration: it is a multiple of "
            "--world-size × --max-duration.",
            accum * per_round,
            wanted,
        )
    return accum
