"""What the model that a run begins with, and the run's hours of audio, decide about its settings."""

import logging
from pathlib import Path
from typing import NamedTuple

from earful.config.components import COMPONENTS, DISTILL, FULL_SIZE, RECOGNITION, Choices, objective_class
from earful.config.model import ModelSettings
from earful.config.run import usual_folder
from earful.config.tags import AMOUNTS, CONTINUED, KEPT_HEAD, NEW_HEAD
from earful.data.cuts import describe_duration, read_cuts
from earful.data.label_folder import stored_info
from earful.data.label_source import USUAL_FOLDER
from earful.data.splits import SplitConfig, split_manifests
from earful.errors import UserError
from earful.experiment.checkpoint import Checkpoint
from earful.experiment.folder import LAST, CheckpointConfig, Experiment
from earful.interop.sources import locate, open_model, pretrained_with
from earful.settings import Values, flag, refuse_idle, same, spell
from earful.tasks.inheritance import head_layer_mismatch, same_name
from earful.tasks.task import with_subset

logger = logging.getLogger(__name__)

# Free to change, but their preset values would not suit another checkpoint's model.
_FOLLOW_THE_SOURCE = ("preset", "encoder_unmasked_dim", "ref_duration", "chunk_size", "left_context_frames")
_OUTPUT_ADAPTER = ("output_adapter_dim", "output_adapter_convs")
_HEAD_KINDS = ("use_ctc", "use_transducer")


class Source(NamedTuple):
    path: Path
    model: ModelSettings
    architecture: Values  # Of its backbone. Nothing may change it.
    suggested: Values  # Defaults that suit it.
    has_head: bool  # One for the layer, and the labels, that the run's head will have.


def folder_of(given: Values) -> Path:
    return Path(given.get("exp_dir") or usual_folder(Choices.from_values(given)))


def begun_checkpoint(given: Values) -> Checkpoint | None:
    return Experiment(folder_of(given), CheckpointConfig()).peek()


def open_source(given: Values) -> Source | None:
    """The model of --init-from or --pretrained-dir."""
    named = given.get("init_from") or given.get("pretrained_dir")
    if not named:
        return None
    path, own = locate(Path(named)), folder_of(given) / LAST
    gone = own.exists() and not path.exists()  # A run that has begun no longer needs it.
    checkpoint = open_model(own if gone else path, verify=False)
    model = ModelSettings.of(checkpoint)
    stored, choices = model.to_values(), model.choices
    wanted = Choices.from_values(given)
    architecture = model.backbone.architecture() | {"frontend": choices.frontend, "encoder": choices.encoder}
    # A run may add adapters that its source lacks. The output adapter goes with a recogniser's head.
    if not wanted.finetunes or not architecture["output_adapter_dim"]:
        architecture = {name: value for name, value in architecture.items() if name not in _OUTPUT_ADAPTER}
    if not architecture.get("adapter_dim"):
        architecture.pop("adapter_dim", None)
    if given.get("keep_layers") and not gone:
        architecture["encoder_layers"] = _layers_kept(given["keep_layers"], architecture, path)
    suggested = {name: stored[name] for name in _FOLLOW_THE_SOURCE if name in stored}
    if choices.objective == wanted.objective != RECOGNITION:
        suggested |= _head_settings(model) | {"num_classes": None}  # So that its head still fits.
    return Source(Path(named), model, architecture, suggested, _has_head(checkpoint, given))


def _has_head(checkpoint: Checkpoint, given: Values) -> bool:
    adapter_dim = given.get("output_adapter_dim") or checkpoint["settings"]["output_adapter_dim"]
    if head_layer_mismatch(checkpoint, given.get("keep_layers"), adapter_dim):
        return False
    if labels := checkpoint["data"].get("labels"):
        return stored_info(Path(given.get("label_dir") or USUAL_FOLDER)).get("identity") == labels["identity"]
    return "num_classes" not in checkpoint["settings"]  # An imported HuBERT's labels are not ours.


def _layers_kept(wanted: int, architecture: Values, path: Path) -> int:
    layers = architecture.get("encoder_layers")
    if layers is None:
        refuse_idle("keep_layers", "a Transformer or a Conformer")
    if wanted >= layers:
        raise UserError(
            f"--keep-layers {wanted} drops nothing, as {path} has {layers}. Lower it, or leave it out."
        )
    return wanted


def refuse_other_architecture(source: Source, given: Values) -> None:
    for name, value in source.architecture.items():
        if not same(given.get(name, value), value):
            remedy = "Use the other encoder's script" if name == "encoder" else "Leave the flag out"
            raise UserError(
                f"{locate(source.path)} has {flag(name)} {spell(value)}, not {spell(given[name])}. "
                f"{remedy}: the architecture comes from the checkpoint."
            )


def objective_to_continue(given: Values) -> str:
    """The one that --init-from was pretrained with, unless this command has begun a run or has labels."""
    source = Path(given["init_from"])
    for candidate in (name for name in COMPONENTS["objective"] if name != RECOGNITION):
        begun = begun_checkpoint(given | {"objective": candidate})  # Each objective has its own usual folder.
        stored = begun["settings"] if begun else {}
        is_this_run = "exp_dir" in given or same_name(stored.get("init_from") or "", source)
        if stored.get("objective") == candidate and is_this_run:
            return candidate
    checkpoint = open_model(locate(source), verify=False)
    ModelSettings.of(checkpoint)  # It names a plug-in that is missing.
    objective = pretrained_with(checkpoint)
    if objective not in COMPONENTS["objective"]:
        objective = None
    if given.get("label_dir") and not (objective and objective_class(objective).needs.labels):
        return Choices().objective
    if objective:
        return objective
    raise UserError(f"{source} is a recogniser, and does not say how it was pretrained. Give --objective.")


def kept_heads(model: ModelSettings, given: Values) -> Values:
    """A recogniser that is fine-tuned keeps its heads, unless flags ask for others."""
    if not model.choices.finetunes or given.get("new_head"):
        return {}
    heads = _head_settings(model)
    if any(given.get(kind, heads[kind]) != heads[kind] for kind in _HEAD_KINDS):
        return {name: value for name, value in heads.items() if name not in _HEAD_KINDS}
    return heads


def _head_settings(model: ModelSettings) -> Values:
    rules = model.objective.rules()
    return {name: value for name, value in model.objective.to_values().items() if rules[name].architecture}


def derived_tags(known: Values, source: Source | None, keeps_head: bool, copies_teacher: bool) -> set[str]:
    """For a new run. `known` holds what the user gives, and what the source model settles."""
    choices, tags = Choices.from_values(known), set[str]()
    if keeps_head:
        tags.add(KEPT_HEAD)
    if choices.objective == DISTILL:
        if source or copies_teacher:
            tags.add(CONTINUED)
    elif source and not choices.finetunes:
        tags.add(CONTINUED)
        if not source.has_head or source.model.choices.objective != choices.objective:
            tags.add(NEW_HEAD)
    goes_by_hours = CONTINUED in tags or (choices.finetunes and not known.get("subset"))
    if choices.preset in FULL_SIZE and goes_by_hours and (seconds := _seconds(known, choices.finetunes)):
        amount = next(name for name, most in AMOUNTS.items() if seconds / 3600 < most)
        tags.add(amount)
        audio = "transcribed audio" if choices.finetunes else "audio"
        logger.info(
            "With %s of %s, the defaults are those for %s.", describe_duration(seconds), audio, amount
        )
    return tags


def _seconds(known: Values, finetunes: bool) -> float | None:
    try:
        splits = SplitConfig.from_values({"full_libri": not finetunes} | known)
        cuts = read_cuts(split_manifests(with_subset(splits, None) if finetunes else splits)[0])
    except UserError:  # The run says what is wrong when it reads its data.
        return None
    return (cuts.take(~cuts.texts.empty) if finetunes else cuts).seconds
