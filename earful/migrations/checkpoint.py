"""Checkpoints of earlier versions, brought up to the current one."""

from typing import Any

Stored = dict[str, Any]

_FULL_SIZE = ("base", "large")
# What the defaults of commit e242c7c were, where they have changed: the tags of a run, and its settings.
_DEFAULTS_OF_E242C7C: list[tuple[str, Stored]] = [
    ("", {"compile": False, "num_workers": 2}),
    ("base", {"keep_last_epochs": 30, "keep_last_k": 5, "keep_round_epochs": True}),
    ("large", {"keep_last_epochs": 30, "keep_last_k": 5, "keep_round_epochs": True}),
    ("tiny three-stage", {"total_updates": 80_000}),
    ("small three-stage", {"total_updates": 80_000}),
    ("large hubert", {"max_sample_size": 320_000}),
    ("large recognition 1h", {"lr": 5e-5, "mask_prob": 0.65}),
    ("large recognition 10h", {"lr": 5e-5, "mask_prob": 0.65}),
    ("large recognition 10h", {"mask_channel_prob": 0.5, "encoder_layerdrop": 0.05}),
    ("large recognition 100h", {"max_duration": 200.0, "mask_prob": 0.65, "freeze_finetune_updates": 0}),
    ("small zipformer fbank hubert", {"max_duration": 32.0, "max_sample_size": 64_080}),
    ("small zipformer fbank hubert eden", {"lr_batches": 500.0, "lr_epochs": 20.0, "max_updates": 2500}),
    ("small recognition", {"lr": 1e-3, "base_lr": 0.02, "mask_prob": 0.1, "mask_length": 5}),
    ("small recognition", {"freeze_finetune_updates": 0, "lr_mult": []}),
]


def from_version_1(checkpoint: Stored) -> Stored:
    settings = _without_icefall_flags(checkpoint["settings"])
    defaults = checkpoint.get("defaults") or _defaults_of_e242c7c(settings)
    values = defaults["settings"] | {"accum_grad": "auto"}
    if settings.get("preset") in _FULL_SIZE and "max_duration" in values:
        values |= {"nominal_max_duration": values["max_duration"], "max_duration": "auto"}
    return checkpoint | {"settings": settings, "defaults": defaults | {"settings": values}}


def _without_icefall_flags(settings: Stored) -> Stored:
    """They are now translated before anything is stored."""
    settings = dict(settings)
    if (use_fp16 := settings.pop("use_fp16", None)) is not None:
        settings["precision"] = "fp16" if use_fp16 else "fp32"
    if settings.pop("enable_musan", None) and not settings["noise_cuts"]:
        settings["noise_cuts"] = [f"{settings['manifest_dir']}/musan_cuts.jsonl.gz"]
    return settings


def _defaults_of_e242c7c(settings: Stored) -> Stored:
    """Its checkpoints do not hold their defaults. A run keeps each former default that it has."""
    kinds = ("preset", "objective", "encoder", "frontend", "optimizer", "scheduler")
    tags = {settings[kind] for kind in kinds if kind in settings}
    if "recognition" in tags:
        tags.add(settings.get("subset") or "100h")
        tags.add("pretrained" if settings.get("init_from") or settings.get("pretrained_dir") else "scratch")
        tags.add("transducer" if settings.get("use_transducer") else "ctc")
    kept = {
        name: value
        for condition, former in _DEFAULTS_OF_E242C7C
        if tags.issuperset(condition.split())
        for name, value in former.items()
        if settings.get(name, value) == value
    }
    return {"situation": sorted(tags), "settings": kept}
