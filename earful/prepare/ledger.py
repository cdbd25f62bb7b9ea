"""CORPUS.prepared.json: what Earful wrote into a manifest folder, and from which input."""

import json
import logging
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from earful import atomic
from earful.errors import UserError
from earful.prepare.summary import Notes, write_notes

logger = logging.getLogger(__name__)

FORMAT_VERSION = 2
_SUFFIX = ".prepared.json"


@dataclass
class Ledger:
    path: Path
    source: str | None = None
    inputs: str | None = None  # `None` until a run has finished.
    manifests: list[str] = field(default_factory=list)
    from_earlier_sources: list[str] = field(default_factory=list)  # Manifests of other splits.
    copies: list[str] = field(default_factory=list)
    rejected: Notes = ()
    repaired: Notes = ()

    @classmethod
    def of(cls, folder: Path, corpus: str) -> Self:
        path = folder / f"{corpus}{_SUFFIX}"
        stored: dict[str, Any]
        try:
            stored = json.loads(path.read_text()) if path.exists() else {"format_version": FORMAT_VERSION}
            if (version := stored.pop("format_version")) > FORMAT_VERSION:
                raise UserError(f"{path} comes from a newer Earful. Upgrade it.")
            if version == 1:
                stored["rejected"] = list(stored["rejected"].items())
            return cls(path, **stored)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise UserError(f"{path} is damaged ({error}). Delete it and its corpus's manifests.") from error

    def is_current(self, inputs: str) -> bool:
        files = [*(self.path.with_name(name) for name in self.manifests), *map(Path, self.copies)]
        return self.inputs == inputs and all(path.exists() for path in files)

    def refuse_others_files(self, names: Collection[str]) -> None:
        for name in set(names).difference(self.manifests, self.from_earlier_sources):
            if (path := self.path.with_name(name)).exists():
                raise UserError(f"{path} was not written by Earful. Choose another --manifest-dir.")

    def claim(self, source: str, names: Collection[str]) -> None:
        """An interrupted run must know its own files, and must not pass as finished."""
        self.refuse_others_files(names)
        if self.source not in (None, source):
            if replaced := sorted(set(names).intersection(self.manifests)):
                logger.warning("Replacing %s, which came from %s.", ", ".join(replaced), self.source)
            self.from_earlier_sources, self.manifests = self.from_earlier_sources + self.manifests, []
        self.from_earlier_sources = [name for name in self.from_earlier_sources if name not in names]
        self.source, self.inputs, self.manifests = source, None, sorted({*self.manifests, *names})
        self.save()

    def finish(self, inputs: str, names: Collection[str], copies: Collection[str]) -> None:
        for name in set(self.manifests).difference(names):
            self.path.with_name(name).unlink(missing_ok=True)
        self.inputs, self.manifests, self.copies = inputs, sorted(names), sorted(copies)
        self.save()

    def save(self) -> None:
        """Also rewrites the two tables, which cover all the corpora in the folder."""
        fields = {name: value for name, value in vars(self).items() if name != "path"}
        atomic.write_json(self.path, {"format_version": FORMAT_VERSION, **fields})
        folder = self.path.parent
        ledgers = [
            self.of(folder, path.name.removesuffix(_SUFFIX))
            for path in sorted(folder.glob(f"[!.]*{_SUFFIX}"))
        ]
        write_notes(folder / "rejected.tsv", (note for ledger in ledgers for note in ledger.rejected))
        write_notes(folder / "repaired.tsv", (note for ledger in ledgers for note in ledger.repaired))
