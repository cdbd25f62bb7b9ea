"""CORPUS.prepared.json: what Earful wrote into a manifest folder, and from which input."""

import logging
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from earful.data.manifest import Cut, read_manifest_cuts
from earful.disk import atomic
from earful.disk.identity import digest_of, file_digest, stamp
from earful.disk.json_lines import parse_json
from earful.disk.ownership import refuse_foreign
from earful.errors import UserError, some_of
from earful.prepare.summary import Notes, check_notes, write_notes

logger = logging.getLogger(__name__)

FORMAT_VERSION = 2
SEPARATOR = ", "  # Between the sources of one corpus.
TABLES = ("rejected.tsv", "repaired.tsv")
_JOURNALS = ("audit", "shards", "packs")
_SUFFIX = ".prepared.json"


def in_brief(source: str | None) -> str:
    """A pattern may stand for thousands of shards."""
    return some_of((source or "").split(SEPARATOR))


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
            stored = parse_json(path.read_bytes()) if path.exists() else {"format_version": FORMAT_VERSION}
            if (version := stored.pop("format_version")) > FORMAT_VERSION:
                raise UserError(f"{path} comes from a newer Earful. Upgrade it.")
            if version == 1:
                stored["rejected"] = list(stored["rejected"].items())
            return cls(path, **stored)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise UserError(f"{path} is damaged ({error}). Delete it and its corpus's manifests.") from error

    @classmethod
    def all_in(cls, folder: Path) -> list[Self]:
        paths = sorted(folder.glob(f"[!.]*{_SUFFIX}"))
        return [cls.of(folder, path.name.removesuffix(_SUFFIX)) for path in paths]

    @property
    def corpus(self) -> str:
        return self.path.name.removesuffix(_SUFFIX)

    @property
    def journal(self) -> Path:
        return self.journal_of("audit")

    def journal_of(self, work: str) -> Path:
        return self.path.with_name(f".{self.corpus}.{work}.jsonl")

    def lists(self, origin: str) -> bool:
        return f"{SEPARATOR}{origin}{SEPARATOR}" in f"{SEPARATOR}{self.source}{SEPARATOR}"

    def cuts(self) -> dict[str, list[Cut]]:
        """By split. A manifest that is damaged gives what can be read of it."""
        found: dict[str, list[Cut]] = {}
        for name in self.manifests + self.from_earlier_sources:
            with suppress(UserError):
                cuts = found.setdefault(name.partition("_cuts_")[2].removesuffix(".jsonl.gz"), [])
                cuts.extend(read_manifest_cuts(self.path.with_name(name)))
        return found

    def is_current(self, inputs: str) -> bool:
        return self.inputs == self._state(inputs) and all(
            (self.path.parent / name).exists() for name in TABLES
        )

    def refuse_others_files(self, names: Collection[str]) -> None:
        for name in set(names).difference(self.manifests, self.from_earlier_sources):
            refuse_foreign(self.path.with_name(name), "--manifest-dir")
        for name in TABLES:
            check_notes(self.path.with_name(name))

    def claim(self, source: str, names: Collection[str], quietly: bool = False) -> None:
        """An interrupted run must know its own files, and must not pass as finished."""
        self.refuse_others_files(names)
        if self.source not in (None, source):
            if (replaced := sorted(set(names).intersection(self.manifests))) and not quietly:
                logger.warning(
                    "Replacing %s, which came from %s.", ", ".join(replaced), in_brief(self.source)
                )
            self.from_earlier_sources, self.manifests = self.from_earlier_sources + self.manifests, []
        self.from_earlier_sources = [name for name in self.from_earlier_sources if name not in names]
        self.source, self.inputs, self.manifests = source, None, sorted({*self.manifests, *names})
        self.save()

    def finish(self, inputs: str | None, names: Collection[str], copies: Collection[str]) -> None:
        """Without `inputs`, the next run looks again."""
        for name in set(self.manifests).difference(names):
            self.path.with_name(name).unlink(missing_ok=True)
        self.manifests, self.copies = sorted(names), sorted(copies)
        self.inputs = inputs and self._state(inputs)
        self.save()

    def retire(self) -> None:
        """For a corpus that is now in the folder under another name."""
        for path in (*map(self.path.with_name, self.manifests), *map(self.journal_of, _JOURNALS)):
            path.unlink(missing_ok=True)
        self.source, self.inputs, self.manifests, self.copies = None, None, [], []
        self.rejected = self.repaired = ()
        self.save()
        if not self.from_earlier_sources:
            self.path.unlink()

    def save(self) -> None:
        """Also rewrites the two tables, which cover all the corpora in the folder."""
        folder = self.path.parent
        ledgers = [other for other in self.all_in(folder) if other.path != self.path]
        ledgers = sorted([*ledgers, self], key=lambda ledger: ledger.path)
        write_notes(folder / TABLES[0], (note for ledger in ledgers for note in ledger.rejected))
        write_notes(folder / TABLES[1], (note for ledger in ledgers for note in ledger.repaired))
        fields = {name: value for name, value in vars(self).items() if name != "path"}
        atomic.write(self.path, {"format_version": FORMAT_VERSION, **fields})

    def _state(self, inputs: str) -> str:
        """Covers what was written too, so that a damaged file is written again."""
        manifests = (file_digest(self.path.with_name(name)) for name in self.manifests)
        return digest_of(
            [inputs, str(self.path.resolve()) if self.copies else "", *manifests, *map(stamp, self.copies)]
        )
