"""Groups of cuts, by corpus or by language, and the share of an epoch that each gets."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from earful.batch import SAMPLE_RATE
from earful.data.cuts import CutTable
from earful.errors import UserError, some_of, suggestion
from earful.settings import LARGEST, SMALLEST, Settings, setting


@dataclass(frozen=True)
class BalanceConfig(Settings):
    """Balance"""

    corpus_weight: tuple[str, ...] = setting(
        (), "NAME=W: shares in proportion to W, for each corpus or language", repeatable=True
    )
    corpus_temperature: float | None = setting(
        None,
        "shares in proportion to hours to this power, times any W; 0: equal; none: each cut once per epoch",
        at_least=0,
        at_most=1,
    )
    group_by: str | None = setting(
        None,
        "what is balanced and reported; none: language if there are several, unless the weights name corpora",
        choices=("corpus", "language"),
    )

    def check(self) -> None:
        self.weights()

    @property
    def balances(self) -> bool:
        return bool(self.corpus_weight) or self.corpus_temperature is not None

    def weights(self) -> dict[str, float]:
        found: dict[str, float] = {}
        for entry in self.corpus_weight:
            name, _, number = map(str.strip, entry.rpartition("="))
            try:
                weight = float(number)
            except ValueError:
                weight = math.nan
            if not name or not 0 < weight < math.inf:
                raise UserError(f"--corpus-weight takes NAME=W with W above 0, as in welsh=2.5, not {entry}.")
            if not SMALLEST <= weight <= LARGEST:
                raise UserError(
                    f"--corpus-weight takes weights from {SMALLEST:g} to {LARGEST:g}, not {entry}. Only "
                    "their ratios count."
                )
            if found.setdefault(name.casefold(), weight) != weight:
                raise UserError(f"--corpus-weight has two weights for {name}. Keep one.")
        return found


@dataclass(frozen=True)
class Groups:
    by: str
    names: list[str]  # Sorted, and in lower case.
    of_cut: np.ndarray  # Into `names`.
    hours: np.ndarray

    @classmethod
    def of(cls, cuts: CutTable, by: str) -> Self:
        """A cut without a language goes by its corpus."""
        origins = cuts.index.value("origins")
        of_cut = cuts.numbers("origin")
        named = [
            (own or corpus).casefold() for own, corpus in zip(origins[by], origins["corpus"], strict=True)
        ]
        samples = np.bincount(of_cut, cuts.samples, len(named))
        numbers = {name: n for n, name in enumerate(sorted({named[n] for n in np.flatnonzero(samples)}))}
        of_origin = np.array([numbers.get(name, 0) for name in named], np.int32)
        return cls(by, list(numbers), of_origin[of_cut], np.bincount(of_origin, samples) / SAMPLE_RATE / 3600)

    @classmethod
    def chosen(cls, cuts: CutTable, config: BalanceConfig) -> Self:
        languages = {name.casefold() for name in cuts.index.value("origins")["language"]} - {""}
        if config.group_by == "language" and not languages:
            raise UserError(
                "--group-by language needs cuts with a language. Give their list a language column."
            )
        corpora = {name.casefold() for name in cuts.index.value("origins")["corpus"]}
        names_corpora = config.corpus_weight and config.weights().keys() <= corpora - languages
        groups = cls.of(
            cuts, config.group_by or ("language" if len(languages) > 1 and not names_corpora else "corpus")
        )
        if len(groups) == 1:
            config.refuse(
                BalanceConfig.rules(), f"several corpora or languages, and there is only {groups.names[0]}"
            )
        return groups

    def __len__(self) -> int:
        return len(self.names)

    def rows(self) -> Iterator[np.ndarray]:
        order = self.of_cut.argsort(kind="stable")
        return iter(np.split(order, np.bincount(self.of_cut).cumsum()[:-1]))

    def shares(self, config: BalanceConfig) -> np.ndarray | None:
        """`None` without balancing, or with nothing to balance."""
        if not config.balances or len(self) == 1:
            return None
        weights = config.weights()
        listed = f"By {self.by} there are {some_of(self.names, 30)}."
        for name in weights:
            if name not in self.names:
                hint = suggestion(name, self.names)
                raise UserError(f"--corpus-weight names {name}, which has no training cuts.{hint} {listed}")
        unnamed = [name for name in self.names if name not in weights]
        if config.corpus_temperature is None and unnamed:
            raise UserError(
                f"--corpus-weight leaves out {some_of(unnamed)}. Name all, or add --corpus-temperature 1, "
                "with which a weight multiplies a group's own share."
            )
        factors = [weights.get(name, 1) for name in self.names]
        shares = self.hours ** (config.corpus_temperature or 0) * factors
        return shares / shares.sum()
