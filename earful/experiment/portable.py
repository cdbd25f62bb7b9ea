"""Taking absolute paths out of checkpoints, since people pass those on."""

import base64
import re
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

RUN_CHECKPOINT = re.compile(r"(last|best-valid-loss|best-probe|epoch-\d+|checkpoint-\d+)\.pt")
PATH_SETTINGS = frozenset(
    {"exp_dir", "manifest_dir", "label_dir", "init_from", "pretrained_dir", "bpe_model", "probe_phones"}
    | {"plugin", "teacher"}
    | {f"{role}_cuts" for role in ("train", "valid", "probe", "noise", "rir")}
)


def without_folders(path: PurePath | str) -> str:
    """Of a path that leads out of the working folder, only the name. A run's checkpoint keeps the run's."""
    place = PurePath(path)
    if not place.is_absolute() and ".." not in place.parts:
        return str(path)
    if RUN_CHECKPOINT.fullmatch(place.name) and place.parent.name not in ("", ".."):
        return f"{place.parent.name}/{place.name}"
    return place.name or "."


def portable(settings: dict[str, Any]) -> dict[str, Any]:
    """Stored settings, with each path shortened."""

    def shortened(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return list(map(without_folders, value))
        return value and without_folders(value)

    return {name: shortened(value) if name in PATH_SETTINGS else value for name, value in settings.items()}


def portable_checkpoint(original: Mapping[str, Any]) -> dict[str, Any]:
    checkpoint = dict(original)
    if settings := checkpoint.get("settings"):
        checkpoint["settings"] = portable(settings)
    if defaults := checkpoint.get("defaults"):
        checkpoint["defaults"] = defaults | {"settings": portable(defaults["settings"])}
    if imported := checkpoint.get("imported"):
        checkpoint["imported"] = imported | {"source": without_folders(imported["source"])}
    vocabulary = checkpoint.get("data", {}).get("vocabulary")
    if vocabulary and vocabulary.get("bpe_model"):
        vocabulary = vocabulary | {"bpe_model": _without_training_files(vocabulary["bpe_model"])}
        checkpoint["data"] = checkpoint["data"] | {"vocabulary": vocabulary}
    return checkpoint


def _without_training_files(bpe_model: str) -> str:
    """sentencepiece notes in a model which files it read and wrote. Both are in base64."""
    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # Deferred: a bare GPU machine lacks it.

    model = ModelProto.FromString(base64.b64decode(bpe_model))
    size = model.ByteSize()
    for field in ("input", "model_prefix", "seed_sentencepieces_file"):
        if getattr(model.trainer_spec, field, None):
            model.trainer_spec.ClearField(field)
    for spec in (model.normalizer_spec, model.denormalizer_spec):
        if spec.normalization_rule_tsv:
            spec.ClearField("normalization_rule_tsv")
    return bpe_model if model.ByteSize() == size else base64.b64encode(model.SerializeToString()).decode()
