"""From the flags that were given to the value of every setting."""

import logging
import math
from pathlib import Path

from earful.build import COMPONENTS, RECOGNITION, Choices, choose, section_of
from earful.config import Settings, Values, flag, spell, unmet_need
from earful.data.label_source import LabelSource
from earful.data.plan import CropConfig, PlanConfig
from earful.data.splits import SplitConfig
from earful.errors import UserError
from earful.interop.sources import locate, open_model
from earful.job.finetuning import FinetuningConfig
from earful.job.icefall import MAY_BE_IDLE, IcefallOnly
from earful.models.backbone import BackboneConfig
from earful.presets import finetuning_values, preset_values, revised_values
from earful.training.device import DeviceConfig
from earful.training.experiment import LAST, CheckpointConfig, Experiment
from earful.training.gpus import uses_gpu
from earful.training.health import HealthConfig
from earful.training.launch import outer_world_size
from earful.training.step import StepConfig
from earful.training.trainer import RunConfig

logger = logging.getLogger(__name__)

Sections = list[type[Settings]]
# Free to change, but their preset values would not suit another checkpoint's model.
_FOLLOW_THE_CHECKPOINT = ("preset", "encoder_unmasked_dim", "ref_duration")
_FORMER_DEFAULTS = {"compile": False, "num_workers": 2}  # As `REVISIONS`, for every preset.
FULL_SIZE = ("base", "large")


def sections(values: Values) -> Sections:
    own: Sections = (
        [FinetuningConfig, PlanConfig] if values["objective"] == RECOGNITION else [LabelSource, CropConfig]
    )
    components = [section_of(kind, values) for kind in COMPONENTS]
    common: Sections = [DeviceConfig, StepConfig, CheckpointConfig, HealthConfig, BackboneConfig]
    return [Choices, RunConfig, SplitConfig, *own, *common, *components, IcefallOnly]


def all_sections(values: Values) -> Sections:
    """Also those of the components that are not chosen."""
    others = [section for table in COMPONENTS.values() for section, _ in table.values()]
    return [*sections(values), *others, FinetuningConfig, LabelSource, CropConfig]


def architecture_of(values: Values, parts: Sections) -> Values:
    return {
        name: values[name] for part in parts for name, rules in part.rules().items() if rules.architecture
    }


def starting_weights(values: Values) -> Path | None:
    """The checkpoint that a new run begins from."""
    source = values.get("init_from") or values.get("pretrained_dir")
    return source and locate(Path(source))


def defaults(given: Values, revised: bool = True) -> Values:
    """What the run would use, given only the choices among these flags."""
    choices = choose(given)
    chosen = [choices[kind] for kind in ("preset", *COMPONENTS)]
    values = preset_values(choices["preset"], chosen)
    if choices["objective"] == RECOGNITION:
        transducer = given.get("use_transducer", not given.get("use_ctc", True))
        chosen += [
            FinetuningConfig.from_values(given).subset,
            "pretrained" if starting_weights(given) else "scratch",
            "transducer" if transducer else "ctc",
        ]
        values |= finetuning_values(chosen) | {"use_transducer": transducer, "use_ctc": not transducer}
    if revised:
        values |= revised_values(chosen)
    else:
        values |= _FORMER_DEFAULTS
    return _complete(values | choices | {"exp_dir": _usual_folder(choices)})


def resolve(given: Values, resumes: bool = True) -> Values:
    """Flags override the preset. Refuses impossible values, and flags that would have no effect.

    Where `sizes_itself` holds, the values are not final until `with_max_duration` has been applied.
    """
    _refuse_contradictions(given)
    fixed, suggested = _inherited(given)
    known = suggested | fixed | given
    stored = _stored(known) if resumes else {}
    default = _defaults_of_this_run(known, stored) | suggested
    if given.keys() & {"num_epochs", "max_updates"}:  # The user's limit replaces the preset's.
        default |= {"num_epochs": None, "max_updates": None}
    for name, value in fixed.items():
        if spell(given.get(name, value)) != spell(value):
            remedy = "Use the other encoder's script" if name == "encoder" else "Leave the flag out"
            raise UserError(
                f"{starting_weights(given)} has {flag(name)} {spell(value)}, not {spell(given[name])}. "
                f"{remedy}: the architecture comes from the checkpoint."
            )
    values = _complete(default | fixed | given | outer_world_size(given.get("world_size")))
    _refuse_idle_flags(given, values)
    if sizes_itself(given, values, resumes):
        return values
    if stored and values["preset"] in FULL_SIZE and not given.keys() & {"max_duration", "accum_grad"}:
        values["max_duration"] = _shared_out(values, stored, defaults(known)["max_duration"])
    return with_max_duration(values["max_duration"], values, given)


def sizes_itself(given: Values, values: Values, resumes: bool = True) -> bool:
    """Whether --max-duration is chosen on the GPU. Beside --accum-grad, that would change the update."""
    return bool(
        uses_gpu(values["device"])
        and values["preset"] in FULL_SIZE
        and values["update_duration"]
        and not given.keys() & {"max_duration", "accum_grad"}
        and not (resumes and _stored(values))
    )


def with_max_duration(max_duration: float, values: Values, given: Values) -> Values:
    values = values | {"max_duration": max_duration}
    values["accum_grad"] = _accumulation(given, values)
    seconds, published = audio_per_update(values), defaults(given | choose(values))["update_duration"]
    if published and seconds < published / 4:
        logger.warning(
            f"An update holds at most {seconds:g} s of audio, where the published run has {published:g} s. "
            "With so little the preset's learning rate may diverge or collapse: --update-duration "
            f"{published:g} restores it."
        )
    return values


def audio_per_update(values: Values) -> float:
    return values["world_size"] * values["accum_grad"] * values["max_duration"]


def _defaults_of_this_run(given: Values, stored: Values) -> Values:
    """A run keeps the defaults that it began with, where they have been revised since, or were chosen."""
    current, former = defaults(given), defaults(given, revised=False)
    if not stored:
        return current
    stored = _complete(stored)
    kept = {name: value for name, value in former.items() if stored.get(name) == value}
    if current["preset"] in FULL_SIZE:
        kept["max_duration"] = stored["max_duration"]
    return current | kept


def _shared_out(values: Values, stored: Values, usual: float) -> float:
    """A micro-batch that was chosen for other GPUs shrinks, if the update would not stay as it was."""
    seconds, update = values["max_duration"], values["update_duration"]
    if not update or seconds == usual or values["world_size"] == stored.get("world_size"):
        return seconds
    per_rank = update / values["world_size"]
    fraction = per_rank / math.ceil(round(per_rank / seconds, 6))
    if math.isclose(fraction, seconds):
        return seconds
    # Below its usual length, fine-tuning might have to leave out cuts that it began with.
    return max(fraction, min(seconds, usual)) if values["objective"] == RECOGNITION else fraction


def _stored(given: Values) -> Values:
    return Experiment(_own_checkpoint(given).parent, CheckpointConfig()).stored_settings()


def _own_checkpoint(given: Values) -> Path:
    return Path(given.get("exp_dir") or _usual_folder(choose(given)), LAST)


def _usual_folder(choices: Values) -> str:
    """The names that run.sh uses."""
    name = "finetune" if choices["objective"] == RECOGNITION else choices["objective"]
    if choices["encoder"] != "transformer":
        name = f"{choices['encoder']}-{name}".removesuffix("-hubert")
    return f"exp/{name}-{choices['frontend']}".removesuffix("-conv")


def _complete(values: Values) -> Values:
    parts = [part.from_values(values).to_values() for part in sections(values)]
    return {name: value for part in parts for name, value in part.items()}


def _inherited(given: Values) -> tuple[Values, Values]:
    """The backbone's architecture in the checkpoint that the run begins from, and defaults that suit it."""
    if (checkpoint := starting_weights(given)) is None:
        return {}, {}
    own = _own_checkpoint(given)
    if own.exists() and not checkpoint.exists():  # A run that has begun no longer needs its source.
        checkpoint = own
    stored = _complete(open_model(checkpoint, verify=False)["settings"])
    kinds = ("frontend", "encoder")
    fixed = architecture_of(stored, [BackboneConfig, *(section_of(kind, stored) for kind in kinds)])
    suggested = {name: stored[name] for name in _FOLLOW_THE_CHECKPOINT if name in stored}
    if stored["objective"] == choose(given)["objective"] != RECOGNITION:  # So that its head still fits.
        suggested |= architecture_of(stored, [section_of("objective", stored)]) | {"num_classes": None}
    return fixed | {kind: stored[kind] for kind in kinds}, suggested


def _refuse_contradictions(given: Values) -> None:
    for first, second in (("update_duration", "accum_grad"), ("pretrained_dir", "init_from")):
        if given.get(first) and given.get(second):
            raise UserError(f"{flag(first)} and {flag(second)} set the same thing. Give only one of them.")
    precision = given.get("precision", "auto")
    if precision != "auto" and given.get("use_fp16") not in (None, precision == "fp16"):
        raise UserError(f"--use-fp16 contradicts --precision {precision}. Give only one of them.")


def _refuse_idle_flags(given: Values, values: Values) -> None:
    rules = {name: rule for part in sections(values) for name, rule in part.rules().items()}
    for name in given:
        lacking = unmet_need(rules[name], values) if name in rules else _home_of(name, values)
        if lacking and name not in MAY_BE_IDLE:
            raise UserError(f"{flag(name)} has no effect in this run: it needs {lacking}. Leave it out.")
        if lacking:
            logger.warning("%s has no effect in this run: it needs %s.", flag(name), lacking)


def _home_of(name: str, values: Values) -> str:
    """The choices under which a flag exists."""
    finetuning = values["objective"] == RECOGNITION
    homes = [
        f"{flag(kind)} {choice}"
        for kind, table in COMPONENTS.items()
        for choice, (section, _) in table.items()
        if name in section.rules() and choice != RECOGNITION and not (finetuning and kind == "objective")
    ]
    return " or ".join(homes) or ("`earful pretrain`" if finetuning else "`earful finetune`")


def _accumulation(given: Values, values: Values) -> int:
    if "accum_grad" in given or not values["update_duration"]:
        return values["accum_grad"]
    wanted, per_round = values["update_duration"], values["world_size"] * values["max_duration"]
    accum = max(1, round(wanted / per_round))
    if abs(accum * per_round - wanted) > 0.1 * wanted:
        logger.warning(
            f"An update holds up to {accum * per_round:g} s of audio, not the {wanted:g} s of "
            "--update-duration: it is a multiple of --world-size × --max-duration."
        )
    return accum
