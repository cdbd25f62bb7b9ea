"""From the flags that were typed to a job. A flag overrides the source model, and that the defaults."""

import math
from collections.abc import Iterator
from pathlib import Path

from earful.config.components import COMPONENTS, RECOGNITION, Choices, objective_class
from earful.config.continuing import CONTINUED
from earful.config.former_defaults import FORMER_DEFAULTS
from earful.config.model import ModelSettings
from earful.config.presets import FULL_SIZE
from earful.config.run import ALL_SECTIONS, Run, usual_folder
from earful.config.situation import Situation
from earful.errors import UserError
from earful.experiment.checkpoint import Checkpoint
from earful.experiment.folder import LAST, CheckpointConfig, Experiment
from earful.experiment.status import refuse_bad_run
from earful.interop.sources import locate, open_model, pretrained_with
from earful.runtime.gpus import uses_gpu
from earful.runtime.launch import outer_world_size
from earful.settings import Rules, Values, flag, refuse_idle, spell
from earful.tasks.derivation import shortened, words_of_begun_run, words_of_new_run
from earful.tasks.inheritance import same_name
from earful.tasks.job import Job

# Free to change, but their preset values would not suit another checkpoint's model.
_FOLLOW_THE_SOURCE = ("preset", "encoder_unmasked_dim", "ref_duration")
# A chosen one beside the second would change the update.
_SET_THE_MICRO_BATCH = {"max_duration", "accum_grad"}
_LIGHT_MASKS = 0.1  # Where --enable-spec-aug 1 meets a preset without masks.


def resolve(given: Values, resumes: bool = True) -> Job:
    """Refuses impossible values, and flags that would have no effect."""
    _refuse_contradictions(given)
    if resumes and given.get("init_from") and "objective" not in given:
        given = given | {"objective": _objective_to_continue(given)}
    fixed, suggested, source = _from_the_source(given)
    checkpoint = Experiment(_folder(fixed | given), CheckpointConfig()).peek() if resumes else None
    begun = Run.of(checkpoint) if checkpoint else None
    if source and not begun:
        refuse_bad_run(Path(given.get("init_from") or given["pretrained_dir"]))
    heads = {}
    if source and source.choices.finetunes and given.get("objective") == RECOGNITION:
        suggested |= (heads := _heads(begun.model if begun else source, given))
    known = suggested | fixed | given
    if checkpoint:
        derived = words_of_begun_run(checkpoint)
    else:
        keeps_head = "use_ctc" in heads and not given.get("bpe_model")
        derived = words_of_new_run(known, keeps_head) if resumes else set()
    situation = Situation.of(known, _choices_to_keep(known, begun), derived)
    defaults = _defaults(situation, checkpoint)
    if source and not begun and (CONTINUED in derived or situation.choices.finetunes):
        defaults = shortened(defaults, given)

    values = defaults.to_values() | suggested
    if given.keys() & {"num_epochs", "max_updates"}:  # The user's limit replaces the preset's.
        values |= {"num_epochs": None, "max_updates": None}
    values |= fixed | given | outer_world_size(given.get("world_size"))
    run = Run.from_values(values | _masks(values, given), typed=given)
    refuse_idle(run.parts(), _of_absent_parts(given, run))

    open_size = run.model.choices.preset in FULL_SIZE and not given.keys() & _SET_THE_MICRO_BATCH
    sizes_itself = bool(
        uses_gpu(run.hardware.device) and open_size and run.loop.update_duration and not begun
    )
    began_with = checkpoint["data"] if checkpoint else {}
    job, seconds = Job(run, defaults, situation.words, sizes_itself, began_with), run.plan.max_duration
    if begun and run.model.choices.preset in FULL_SIZE and "max_duration" not in given:
        seconds = _shared_out(run, begun, seconds) if open_size else begun.plan.max_duration
    return job if sizes_itself else job.with_max_duration(seconds)


def _objective_to_continue(given: Values) -> str:
    """The one that --init-from was pretrained with, unless this command has begun a run or has labels."""
    source = Path(given["init_from"])
    for objective in (name for name in COMPONENTS["objective"] if name != RECOGNITION):
        # Without --exp-dir, each objective has its own folder.
        begun = Experiment(_folder(given | {"objective": objective}), CheckpointConfig()).peek()
        stored = begun["settings"] if begun else {}
        is_this_run = "exp_dir" in given or same_name(stored.get("init_from") or "", source)
        if stored.get("objective") == objective and is_this_run:
            return objective
    own = pretrained_with(open_model(locate(source), verify=False))
    if given.get("label_dir") and not (own and objective_class(own).needs.labels):
        return Choices().objective
    if own:
        return own
    raise UserError(f"{source} is a recogniser, and does not say how it was pretrained. Give --objective.")


def _masks(values: Values, given: Values) -> Values:
    """What icefall's --enable-spec-aug makes of a recogniser's masks."""
    wanted, names = given.get("enable_spec_aug"), ("mask_prob", "mask_channel_prob")
    if wanted is None or values["objective"] != RECOGNITION or wanted == any(values[name] for name in names):
        return {}
    changes = {"mask_prob": _LIGHT_MASKS} if wanted else dict.fromkeys(names, 0.0)
    for name in (name for name in changes if given.get(name, changes[name]) != changes[name]):
        raise UserError(
            f"--enable-spec-aug {spell(wanted)} contradicts {flag(name)} {given[name]:g}. Give only one."
        )
    return changes


def _choices_to_keep(known: Values, begun: Run | None) -> Choices | None:
    """Another model is refused later, and its optimiser would only confuse the message."""
    old, new = begun and begun.model.choices, Choices.from_values(known)
    return old if old and (old.objective, old.encoder) == (new.objective, new.encoder) else None


def _defaults(situation: Situation, checkpoint: Checkpoint | None) -> Run:
    """A run keeps those that it began with, unless its flags now make another situation."""
    current = Run.by_default(situation)
    if checkpoint is None:
        return current
    if "defaults" not in checkpoint:
        stored, former = Run.of(checkpoint).to_values(), situation.matching(FORMER_DEFAULTS)
        kept = {name: value for name, value in former.items() if spell(stored.get(name)) == spell(value)}
    else:
        same = set(checkpoint["defaults"]["situation"]) == situation.words
        kept = checkpoint["defaults"]["settings"] if same else {}
    # The weights depend on it, whatever the situation.
    kept = kept | {"normalize_eps": Run.of(checkpoint).model.backbone.common.normalize_eps}
    return Run.from_values(current.to_values() | kept)


def _shared_out(run: Run, begun: Run, usual: float) -> float:
    """A micro-batch that was chosen for other GPUs shrinks, if the update would not stay as it was."""
    seconds, update, ranks = begun.plan.max_duration, run.loop.update_duration, run.loop.world_size
    if not update or seconds == usual or ranks == begun.loop.world_size:
        return seconds
    fraction = update / ranks / math.ceil(round(update / ranks / seconds, 6))
    if math.isclose(fraction, seconds):
        return seconds
    # Below its usual length, fine-tuning might have to leave out cuts that it began with.
    return max(fraction, min(seconds, usual)) if run.finetuning else fraction


def _folder(given: Values) -> Path:
    return Path(given.get("exp_dir") or usual_folder(Choices.from_values(given)))


def _from_the_source(given: Values) -> tuple[Values, Values, ModelSettings | None]:
    """Of the model that the run begins from: its backbone's architecture, defaults that suit it, and all."""
    if not (named := given.get("init_from") or given.get("pretrained_dir")):
        return {}, {}, None
    source, own = locate(Path(named)), _folder(given) / LAST
    gone = own.exists() and not source.exists()  # A run that has begun no longer needs it.
    model = ModelSettings.of(open_model(own if gone else source, verify=False))
    stored, choices = model.to_values(), model.choices
    fixed = model.backbone.architecture() | {"frontend": choices.frontend, "encoder": choices.encoder}
    for name, value in fixed.items():
        if spell(given.get(name, value)) != spell(value):
            remedy = "Use the other encoder's script" if name == "encoder" else "Leave the flag out"
            raise UserError(
                f"{source} has {flag(name)} {spell(value)}, not {spell(given[name])}. "
                f"{remedy}: the architecture comes from the checkpoint."
            )
    suggested = {name: stored[name] for name in _FOLLOW_THE_SOURCE if name in stored}
    if choices.objective == Choices.from_values(given).objective != RECOGNITION:
        # So that its head still fits.
        head = {name: stored[name] for name, rules in model.objective.rules().items() if rules.architecture}
        suggested |= head | {"num_classes": None}
    return fixed, suggested, model


def _heads(model: ModelSettings, given: Values) -> Values:
    """A recogniser that is fine-tuned keeps its heads, unless flags ask for others."""
    if not model.choices.finetunes or given.get("new_head"):
        return {}
    kinds = {"use_ctc", "use_transducer"}
    shape = {name for name, rules in model.objective.rules().items() if rules.architecture}
    wanted = shape - kinds if given.keys() & kinds else shape
    return {name: value for name, value in model.objective.to_values().items() if name in wanted}


def _refuse_contradictions(given: Values) -> None:
    for first, second in (("update_duration", "accum_grad"), ("pretrained_dir", "init_from")):
        if given.get(first) and given.get(second):
            raise UserError(f"{flag(first)} and {flag(second)} set the same thing. Give only one of them.")
    precision = given.get("precision", "auto")
    if precision != "auto" and given.get("use_fp16") not in (None, precision == "fp16"):
        raise UserError(f"--use-fp16 contradicts --precision {precision}. Give only one of them.")


def _of_absent_parts(given: Values, run: Run) -> Iterator[tuple[str, Rules, str]]:
    """The typed flags that this run does not have, with the choices under which they exist."""
    present = run.to_values()
    for name in (name for name in given if name not in present):
        homes = [
            f"{flag(kind)} {choice}"
            for kind, table in COMPONENTS.items()
            for choice, (section, _) in table.items()
            if name in section.rules()
            and choice != RECOGNITION
            and not (run.finetuning and kind == "objective")
        ]
        rules = next(section.rules()[name] for section in ALL_SECTIONS if name in section.rules())
        yield (
            name,
            rules,
            " or ".join(homes) or ("`earful pretrain`" if run.finetuning else "`earful finetune`"),
        )
