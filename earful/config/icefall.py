"""icefall's spellings, translated into Earful's own flags, so that commands written for it work."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from earful.batch import SAMPLE_RATE
from earful.data.splits import SplitConfig
from earful.errors import UserError
from earful.settings import Settings, Values, flag, setting, spell

logger = logging.getLogger(__name__)

# Flags of both toolkits, which icefall's commands give also where they have no effect. There they only warn.
GIVEN_BY_HABIT = frozenset({"master_port", "final_dim", "dropout_features", "mask_channel_length"})
_MUSAN = "musan_cuts.jsonl.gz"
_MASKS = ("mask_prob", "mask_channel_prob")
_LIGHT_MASKS = 0.1  # Where --enable-spec-aug 1 meets a preset without masks.
_SAMPLER = "lhotse's sampler, which the epoch plan replaces"
_OTHER_MASKS = "a kind of masking that Earful lacks"


def _idle(default: Any, lacking: str, **rules: Any) -> Any:
    return setting(default, "no effect", needs=(lacking, lambda settings: False), **rules)


@dataclass(frozen=True)
class IcefallFlags(Settings):
    """Accepted for icefall's sake"""

    use_fp16: bool | None = setting(None, "1 means --precision fp16, and 0 fp32")
    loss_weights: float | None = setting(None, "the same as --feature-penalty", at_least=0)
    enable_musan: bool | None = setting(None, f"1 means --noise-cuts MANIFEST_DIR/{_MUSAN}")
    enable_spec_aug: bool | None = setting(None, "in fine-tuning, 0 turns the masks off, and 1 on")
    untie_final_proj: bool = _idle(False, "several label sets")
    skip_nomask: bool = _idle(False, "a loss that is computed although its weight is 0")
    required_seq_len_multiple: int = _idle(2, "an encoder that pads its input")
    num_buckets: int = _idle(30, _SAMPLER)
    bucketing_sampler: bool = _idle(True, _SAMPLER)
    shuffle: bool = _idle(True, _SAMPLER)
    drop_last: bool = _idle(True, _SAMPLER)
    spec_aug_time_warp_factor: int = _idle(80, "time warping, which Earful lacks")
    mask_other: float = _idle(0.0, _OTHER_MASKS)
    mask_min_space: int = _idle(1, _OTHER_MASKS)
    mask_channel_other: float = _idle(0.0, _OTHER_MASKS)
    mask_channel_min_space: int = _idle(1, _OTHER_MASKS)
    # Any other value of these would ask for something that Earful does not do.
    mask_selection: str = _idle("static", _OTHER_MASKS, choices=("static",))
    mask_channel_selection: str = _idle("static", _OTHER_MASKS, choices=("static",))
    no_mask_overlap: bool = _idle(False, _OTHER_MASKS, at_most=0)
    no_mask_channel_overlap: bool = _idle(False, _OTHER_MASKS, at_most=0)
    sample_rate: int = _idle(
        SAMPLE_RATE, "a model for another rate", at_least=SAMPLE_RATE, at_most=SAMPLE_RATE
    )


def translate(flags: Values, in_files: Values) -> Values:
    """Return the flags in Earful's own spelling. `in_files` has the keys at the top of the config files."""
    given = in_files | flags
    theirs = IcefallFlags.from_values(given)
    for name, rules in theirs.rules().items():
        if name in given and rules.needs:
            logger.warning("%s has no effect here: it needs %s.", flag(name), rules.needs[0])
    ours = {name: value for name, value in flags.items() if name not in theirs.rules()}

    def imply(name: str, value: object, by: str, neutral: object = None) -> None:
        if flags.get(name, neutral) not in (neutral, value):
            raise UserError(
                f"{flag(by)} {spell(given[by])} contradicts {flag(name)} {spell(flags[name])}. "
                "Give only one of them."
            )
        ours[name] = value

    if "base_lr" in given and "optimizer" not in given:
        ours["optimizer"] = "scaled-adam"  # icefall trains both encoders with it.
    if theirs.use_fp16 is not None:
        imply("precision", "fp16" if theirs.use_fp16 else "fp32", "use_fp16", neutral="auto")
    if theirs.loss_weights is not None:
        imply("feature_penalty", theirs.loss_weights, "loss_weights")
    if theirs.enable_spec_aug is not None and given.get("objective") != "recognition":
        raise UserError("--enable-spec-aug has no effect here: it needs `earful finetune`. Leave it out.")
    if theirs.enable_spec_aug is False:
        for name in _MASKS:
            imply(name, 0.0, "enable_spec_aug")
    if theirs.enable_musan is False and given.get("noise_cuts"):
        imply("noise_cuts", [], "enable_musan")
    if theirs.enable_musan and not given.get("noise_cuts"):
        ours["noise_cuts"] = [_musan(SplitConfig.from_values(given).manifest_dir)]
        if given.get("train_cuts") and given.get("valid_cuts"):  # The folder was named only for this.
            ours.pop("manifest_dir", None)
    return ours


def _musan(manifest_dir: Path) -> Path:
    if not (path := manifest_dir / _MUSAN).is_file():
        raise UserError(f"--enable-musan 1 needs {path}. Put it there, or give --noise-cuts.")
    return path


def masks_for_spec_aug(values: Values, flags: Values) -> Values:
    """What --enable-spec-aug 1 adds, once the preset has told whether the run has masks."""
    if any(values[name] for name in _MASKS):
        return {}
    if "mask_prob" in flags:
        raise UserError("--enable-spec-aug 1 contradicts --mask-prob 0. Give only one of them.")
    return {"mask_prob": _LIGHT_MASKS}
