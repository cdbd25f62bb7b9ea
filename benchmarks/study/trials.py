"""The fine-tuning runs among which the dev speakers choose, for each row and amount of labelled audio."""

from dataclasses import dataclass

_RATE_FLAGS = {"adamw": ("--lr",), "scaled": ("--scheduler", "three-stage", "--base-lr")}
_MASK_PROBS = {"masked": 0.15, "heavily-masked": 0.3}


@dataclass(frozen=True)
class Trial:
    optimiser: str
    rate: str
    updates: int
    masking: str = ""  # Masks delay overfitting, but from scratch also the end of CTC's plateau.

    @property
    def name(self) -> str:
        return "-".join(filter(None, (self.optimiser, self.rate, self.masking)))

    def flags(self, updates: int | None) -> tuple[object, ...]:
        length = ("--total-updates", updates or self.updates, "--max-duration", 20)
        return (*length, *_RATE_FLAGS[self.optimiser], self.rate)

    def masks(self, from_scratch: bool) -> tuple[object, ...]:
        if self.masking:
            return ("--mask-prob", _MASK_PROBS[self.masking], "--mask-length", 4)
        return ("--mask-prob", 0) if from_scratch else ()


def _zipformer_from_scratch(updates: int) -> list[Trial]:
    """AdamW does worse here, and so do shorter runs without masks."""
    return [Trial("scaled", rate, updates, "masked") for rate in ("0.015", "0.03", "0.06", "0.12")]


_TRANSFORMER = {10: [Trial("adamw", "1e-3", 800)], 45: [Trial("adamw", "1e-3", 1600)]}
_ZIPFORMER = {10: [Trial("adamw", "2e-3", 1000)], 45: [Trial("adamw", "2e-3", 2000)]}

TRIALS: dict[str, dict[int, list[Trial]]] = {
    "transformer-scratch": {
        10: [Trial("adamw", "1e-3", 800), Trial("adamw", "5e-4", 1600)],
        45: [Trial("adamw", rate, 3200) for rate in ("1e-3", "3e-4")],  # ScaledAdam stays on CTC's plateau.
    },
    "transformer-hubert": _TRANSFORMER,
    "transformer-wav2vec2": _TRANSFORMER,
    "zipformer-scratch": {
        10: [*_zipformer_from_scratch(2000), Trial("scaled", "0.03", 4000, "heavily-masked")],
        45: _zipformer_from_scratch(4000),
    },
    "zipformer-hubert": _ZIPFORMER,
    "zipformer-iteration2": _ZIPFORMER | {45: [*_ZIPFORMER[45], Trial("scaled", "0.015", 4000, "masked")]},
    "zipformer-teacher": _ZIPFORMER,
}
