"""Which components flags choose, and which defaults hold then."""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Self

from earful.config.components import COMPONENTS, Choices, objective_class
from earful.config.continuing import CONTINUED, CONTINUING
from earful.config.presets import PRESETS
from earful.defaults import Default, matching
from earful.objectives.recognition.defaults import FinetuningConfig
from earful.settings import Values

_STARTS, _HEADS = ("scratch", "pretrained"), ("ctc", "transducer")
# Each amount of audio that has settings of its own stands for the hours up to its bound, which is about
# halfway to the next on a log scale.
AMOUNTS = {"10min": 0.4, "1h": 3.2, "10h": 32.0, "100h": 320.0, "1000h": math.inf}
KEPT_HEAD = "recogniser"  # A recogniser is fine-tuned further, with its own head.
# The words that follow from the source model and the data, and not from flags.
DERIVED_WORDS = frozenset({*AMOUNTS, CONTINUED, KEPT_HEAD})
OTHER_WORDS = (*DERIVED_WORDS, *_STARTS, *_HEADS)  # Than presets and components.


@dataclass(frozen=True)
class Situation:
    choices: Choices
    words: frozenset[str]  # Those that a condition may ask for.
    typed: frozenset[str]

    @classmethod
    def of(cls, given: Values, begun: Choices | None = None, derived: Collection[str] = ()) -> Self:
        """`begun` holds the choices of the run that is resumed, and `derived` some of `DERIVED_WORDS`."""
        choices, typed = Choices.from_values(given), frozenset(given)
        words = {choices.preset, choices.objective, choices.encoder, choices.frontend, *derived}
        if choices.finetunes:
            pretrained = given.get("init_from") or given.get("pretrained_dir")
            transducer = given.get("use_transducer", not given.get("use_ctc", True))
            found = words & AMOUNTS.keys()
            amount = FinetuningConfig.from_values(given).subset or next(iter(found), "100h")
            words = words - found | {amount, _STARTS[bool(pretrained)], _HEADS[transducer]}
        liked = begun.to_values() if begun else cls(choices, frozenset(words), typed).defaults()

        usual = "scaled-adam" if choices.encoder == "zipformer" and not choices.finetunes else "adamw"
        # icefall trains both encoders with ScaledAdam, and --base-lr is how its users ask for that.
        optimizer = given.get(
            "optimizer", "scaled-adam" if "base_lr" in given else liked.get("optimizer", usual)
        )
        scheduler = "eden" if optimizer == "scaled-adam" else "three-stage" if choices.finetunes else "linear"
        if optimizer == liked.get("optimizer"):
            scheduler = liked.get("scheduler", scheduler)
        choices = Choices.from_values({"optimizer": optimizer, "scheduler": scheduler} | given)
        return cls(choices, frozenset({*words, choices.optimizer, choices.scheduler}), typed)

    def defaults(self) -> Values:
        """Only those that a table sets."""
        return self.matching(all_defaults())

    def matching(self, table: Iterable[Default]) -> Values:
        return matching(table, self.words, self.typed)


def all_defaults() -> list[Default]:
    tables = {**PRESETS, **{name: objective_class(name).defaults for name in COMPONENTS["objective"]}}
    tables[CONTINUED] = CONTINUING
    return [entry.only(owner) for owner, table in tables.items() for entry in table]
