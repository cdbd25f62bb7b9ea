"""fp16 loss scaling."""

from dataclasses import dataclass

_START, _HIGHEST = 2.0**14, 2.0**24
_SMALL = 128.0
_PATIENCE, _PATIENCE_WHEN_SMALL = 2000, 50


@dataclass
class LossScale:
    """Halves on an overflow, down to 1, and doubles after a run of clean updates.

    A small scale doubles much sooner: one bad stretch must not leave gradients underflowing for hours.
    """

    value: float = _START
    clean_updates: int = 0

    @property
    def exhausted(self) -> bool:
        """An overflow can no longer be blamed on the scale."""
        return self.value <= 1

    def record(self, finite: bool) -> None:
        self.clean_updates = self.clean_updates + 1 if finite else 0
        if not finite:
            self.value = max(1.0, self.value / 2)
        elif self.clean_updates >= (_PATIENCE_WHEN_SMALL if self.value < _SMALL else _PATIENCE):
            self.value, self.clean_updates = min(_HIGHEST, self.value * 2), 0
