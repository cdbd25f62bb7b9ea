"""CORPUS.prepared.json: what Earful wrote into a manifest folder, and from which input."""

from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from earful.data.manifest import Cut, read_manifest_cuts
from earful.errors import UserError, some_of
from earful.io import atomic
from earful.io.identity import digest_of, file_digest, stamp
from earful.io.json_lines import parse_json
from earful.migrations.ledger import upgrade
from earful.prepare.manifests import split_of
from earful.prepare.summary import Notes, own_files, write_notes

FORMAT_VERSION = 3
SEPARATOR = ", "  # Between the sources of one corpus.
TABLES = ("rejected.tsv", "repaired.tsv")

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
    origins: dict[str, list[str]] = field(default_factory=dict)  # The sources of each manifest, if known.
    copies: list[str] = field(default_factory=list)
    packing: bool = False
    rejected: Notes = ()
    repaired: Notes = ()

    @classmethod
    def of(cls, folder: Path, corpus: str) -> Self:
        path = folder / f"{corpus}{_SUFFIX}"
        stored: dict[str, Any]
        try:
            stored = parse_json(path.read_bytes()) if path.exists() else {"format_version": FORMAT_VERSION}
            if stored["format_version"] > FORMAT_VERSION:
                raise UserError(f"{path} comes from a newer Earful. Upgrade it.")
            stored = upgrade(stored)
            del stored["format_version"]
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
    def sources(self) -> list[str]:
        return (self.source or "").split(SEPARATOR)

    def journal_of(self, work: str) -> Path:
        return self.path.with_name(f".{self.corpus}.{work}.jsonl")

    def lists(self, origin: str) -> bool:
        return f"{SEPARATOR}{origin}{SEPARATOR}" in f"{SEPARATOR}{self.source}{SEPARATOR}"

    @property
    def all_manifests(self) -> list[str]:
        return self.manifests + self.from_earlier_sources

    def other_sources(self, manifest: str, origin: str) -> list[str]:
        """Those of a manifest's sources that `origin` does not name."""
        named = set(origin.split(SEPARATOR))
        sources = self.origins.get(manifest, ["an earlier source"])
        return [source for source in sources if not named.issuperset(source.split(SEPARATOR))]

    def replaced_by(self, names: Collection[str], origin: str) -> list[str]:
        """The manifests that get new content, and those that go because their sources lack that split."""
        return [name for name in self.all_manifests if name in names or not self.other_sources(name, origin)]

    def cuts(self, names: Iterable[str]) -> dict[str, list[Cut]]:
        """By split. A manifest that is damaged gives what can be read of it."""
        found: dict[str, list[Cut]] = {}
        for name in names:
            with suppress(UserError):
                found.setdefault(split_of(name), []).extend(read_manifest_cuts(self.path.with_name(name)))
        return found

    def is_current(self, inputs: str) -> bool:
        return self.inputs == self._state(inputs) and all(
            (self.path.parent / name).exists() for name in TABLES
        )

    def refuse_others_files(self, names: Collection[str]) -> None:
        unclaimed = sorted(set(names).difference(self.all_manifests))
        own_files(self.path.parent).refuse_foreign([*unclaimed, *TABLES])

    def claim(self, source: str, origins: Mapping[str, list[str]], replaced: Collection[str]) -> None:
        """An interrupted run must know its own files, and must not pass as finished."""
        self.refuse_others_files(origins)
        claimed = {*origins, *replaced}
        self.from_earlier_sources = [name for name in self.all_manifests if name not in claimed]
        self.source, self.inputs, self.manifests = source, None, sorted(claimed)
        self.origins |= origins
        self.save()

    def finish(self, inputs: str | None, names: Collection[str], copies: Collection[str]) -> None:
        """Without `inputs`, the next run looks again."""
        for name in set(self.manifests).difference(names):
            self.path.with_name(name).unlink(missing_ok=True)
            self.origins.pop(name, None)
        self.manifests, self.copies = sorted(names), sorted(copies)
        self.inputs = inputs and self._state(inputs)
        self.save()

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
