"""A model as another toolkit stores it, and the strict mapping of its weights onto ours."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from earful.batch import SAMPLE_RATE
from earful.config.model import ModelSettings, load_recogniser
from earful.config.tags import choose
from earful.errors import UserError, some_of
from earful.experiment.checkpoint import FORMAT_VERSION, Checkpoint
from earful.settings import Values
from earful.text.rule import writes_both_cases
from earful.text.vocabulary import BLANK, Vocabulary

Weights = dict[str, Tensor]
# (their name, ours), for parts of names. A * stands for a number. The first pair that fits is used.
Names = Sequence[tuple[str, str]]

MASK_VECTOR = "backbone.mask_vector"
# The only weights that may be left over, as no forward pass reads them.
_UNUSED = re.compile(r".*(layers\.\d+\.bypass_scale|downsample_output\.bias)")
_SPLIT_PROJECTIONS = ("q_proj", "k_proj", "v_proj")
_LARGE_WIDTH = 1024


@dataclass(frozen=True)
class ForeignModel:
    settings: Values  # Under our names.
    weights: Weights  # Under theirs.
    names: Names
    vocabulary: Vocabulary | None = None
    notes: Sequence[str] = ()
    pretrained_with: str | None = None  # A recogniser's objective before it was fine-tuned.
    licence: str | None = None


def require(settings: Mapping[str, Any], supported: Mapping[str, Any]) -> None:
    """Refuse a variant by name. An absent setting has the supported value."""
    for name, value in supported.items():
        if settings.get(name, value) != value:
            raise UserError(f"it has {name} = {settings[name]}, and Earful supports only {value}.")


def rename(name: str, names: Names) -> str | None:
    for theirs, ours in names:
        if match := re.fullmatch(re.escape(theirs).replace(r"\*", r"(\d+)") + r"(\..+)?", name):
            *numbers, rest = match.groups(default="")
            return ours.replace("*", "{}").format(*numbers) + rest
    return None


def to_our_names(weights: Weights, names: Names) -> tuple[Weights, list[str]]:
    """Also returns the names that have no counterpart."""
    ours = {}
    unknown = []
    for name, weight in weights.items():
        renamed = rename(name, names)
        if renamed is None or renamed in ours:
            unknown.append(name)
        else:
            ours[renamed] = weight
    for name in [name for name in ours if ".q_proj." in name]:
        parts = [name.replace("q_proj", part) for part in _SPLIT_PROJECTIONS]
        if all(part in ours and ours[part].shape == ours[name].shape for part in parts):
            ours[name.replace("q_proj", "qkv")] = torch.cat([ours.pop(part) for part in parts])
    return ours, unknown


def to_their_names(weights: Weights, names: Names) -> Weights:
    """Weights without a counterpart are left out."""
    apart = {}
    for name, weight in weights.items():
        if ".qkv." in name:
            for part, piece in zip(_SPLIT_PROJECTIONS, weight.chunk(3), strict=True):
                apart[name.replace("qkv", part)] = piece
        else:
            apart[name] = weight
    backwards = [(ours, theirs) for theirs, ours in names]
    renamed = {rename(name, backwards): weight for name, weight in apart.items()}
    return {name: weight for name, weight in renamed.items() if name}


def to_checkpoint(foreign: ForeignModel, source: str, backbone_only: bool) -> Checkpoint:
    """Every weight is accounted for, on both sides. The exceptions are announced in `imported.notes`."""
    settings = _complete(foreign.settings)
    notes = list(foreign.notes)
    if foreign.vocabulary and writes_both_cases(foreign.vocabulary.alphabet):
        notes.append("It writes both cases, which only `earful import --text-rule as-written` keeps apart.")
    with torch.device("meta"):
        shapes = {n: w.shape for n, w in settings.build(foreign.vocabulary).state_dict().items()}
    unused = [name for name in foreign.weights if _UNUSED.fullmatch(name)]
    if unused:
        notes.append(f"{len(unused)} tensors that the Zipformer never uses are left out.")
    used = {name: weight for name, weight in foreign.weights.items() if name not in unused}
    weights, unknown = to_our_names(used, foreign.names)

    head = [name for name in shapes if not name.startswith("backbone.")]
    if backbone_only:
        dropped = [name for name in used if not _in_backbone(name, foreign.names)]
        if dropped:
            notes.append(f"The head is left out: {some_of(dropped)}.")
        weights = {name: weight for name, weight in weights.items() if name.startswith("backbone.")}
        unknown = [name for name in unknown if name not in dropped]
    elif weights.keys().isdisjoint(head):
        notes.append("It has no head, so training begins with a new one.")
    if weights.keys().isdisjoint(head):
        shapes = {name: shape for name, shape in shapes.items() if name not in head}
    if MASK_VECTOR not in weights:
        notes.append("It has no mask vector, so that is drawn at random. Only training with masks uses it.")
        weights[MASK_VECTOR] = torch.rand(shapes[MASK_VECTOR], generator=torch.Generator().manual_seed(0))

    if missing := [name for name in shapes if name not in weights]:
        absent = [name for name in _their_names(missing, foreign) if name not in used]
        raise UserError(f"it lacks {some_of(absent or missing)}, which would stay random.")
    extra = unknown + [name for name in used if rename(name, foreign.names) in weights.keys() - shapes]
    if extra:
        raise UserError(
            f"Earful has no place for {some_of(extra)}. If they are a head, `earful import "
            "--backbone-only 1` leaves them out."
        )
    model = {name: _fit(name, weights[name], shape, foreign) for name, shape in shapes.items()}
    vocabulary = foreign.vocabulary and foreign.vocabulary.to_stored()
    return {
        "format_version": FORMAT_VERSION,
        "model": model,
        "settings": settings.to_values(),
        "data": {"vocabulary": vocabulary} if vocabulary else {},
        "imported": {
            "source": source,
            "notes": notes,
            "pretrained_with": foreign.pretrained_with,
            "licence": foreign.licence,
        },
    }


def correct_blank(checkpoint: Checkpoint) -> None:
    """A model converted from fairseq may have <s> as its blank, although its settings name <pad>.

    Without speech a CTC model emits its blank, so its output on faint noise shows which token that is.
    """
    tokens = checkpoint["data"].get("vocabulary", {}).get("tokens", [])
    if "<s>" not in tokens or "ctc.output.bias" not in checkpoint["model"]:
        return
    recogniser = load_recogniser(checkpoint, Path(checkpoint["imported"]["source"]))
    assert recogniser.ctc
    generator = torch.Generator("cpu").manual_seed(0)
    noise = 0.01 * torch.randn(1, SAMPLE_RATE // 2, generator=generator, device="cpu")
    with torch.no_grad():
        path = recogniser.ctc(recogniser.backbone.extract_features(noise)[0]).argmax(-1)
    other = tokens.index("<s>")
    if (path == other).float().mean() > 0.5 and not (path == BLANK).any():
        order = list(range(len(tokens)))
        order[BLANK], order[other] = other, BLANK
        for name in ("ctc.output.weight", "ctc.output.bias"):
            checkpoint["model"][name] = checkpoint["model"][name][order]
        note = "Its blank is really <s>, not the token that its settings name."
        checkpoint["imported"]["notes"].append(note)


def _in_backbone(name: str, names: Names) -> bool:
    """Also true of an unknown weight inside one of the backbone's modules, which no flag may drop."""
    modules = {theirs.partition(".")[0] for theirs, ours in names if ours.startswith("backbone.")}
    return name.partition(".")[0] in modules


def _complete(given: Values) -> ModelSettings:
    large = given.get("encoder_embed_dim", 0) >= _LARGE_WIDTH
    choices, _ = choose(given | {"preset": "large" if large else "base"})
    return ModelSettings.from_values(given | choices.to_values())


def _their_names(ours: list[str], foreign: ForeignModel) -> list[str]:
    return list(to_their_names(dict.fromkeys(ours, torch.empty(3)), foreign.names))


def _fit(name: str, weight: Tensor, shape: torch.Size, foreign: ForeignModel) -> Tensor:
    if name == "quantiser.codebook" and weight.shape == (1, shape[0] * shape[1], shape[2]):
        weight = weight.reshape(shape)
    if weight.shape == (*shape, 1):  # A pointwise convolution
        weight = weight.squeeze(-1)
    if weight.shape != shape:
        theirs = some_of(_their_names([name], foreign) or [name])
        raise UserError(
            f"{theirs} has the shape {tuple(weight.shape)}, but its settings imply {tuple(shape)}."
        )
    return weight.detach().float()
