"""Finding held-out audio among training cuts, whatever its name, container, codec, rate, level or place.

A training cut leaks if it overlaps a held-out cut in the same file, or a stretch that repeats a held-out cut.
Fingerprints propose such stretches, and the waveforms then decide.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import accumulate, chain, product
from pathlib import Path
from typing import NamedTuple

import numpy as np

from earful.audio import landmarks
from earful.audio.coherence import repeated_stretch
from earful.audio.reading import ALL_CHANNELS, UnreadableAudio, read_audio
from earful.batch import SAMPLE_RATE
from earful.data.columns import Writer
from earful.data.fingerprints import (
    JOURNAL,
    Fingerprints,
    clip_of,
    fingerprint,
    journals_beside,
    recording_of,
    stored_fingerprints,
)
from earful.data.index import columns_of_manifests
from earful.data.manifest import Cut, corpus_of, is_prepared, name_parts, read_manifest_cuts
from earful.data.split_rule import AMBIGUOUS, is_certain, is_held_out, split_named
from earful.errors import some_of
from earful.io import atomic
from earful.io.identity import digest_of, file_digest
from earful.io.json_lines import append_line, fits, read_lines
from earful.runtime.prefetch import prefetch
from earful.runtime.world import Place

# In a run's folder: its training manifests, and those of the runs that it builds on.
TRAINED_ON = "trained-on"
_COMPARED = ".compared.jsonl"  # Beside manifests: the hashes of those that have no audio in common.
_LEAST_OVERLAP = SAMPLE_RATE // 10  # Neighbouring segments often share a few frames.
# So many candidates may fail at one place of a cut. A jingle would otherwise be compared with all its uses.
_MOST_REFUTED, _REFUTED_WITHIN = 3, 4 * SAMPLE_RATE
_QUICKLY_COMPARED = 1800 * SAMPLE_RATE


class _Stretches:
    """Those of one recording that have held-out audio, each with the cut whose audio it is."""

    def __init__(self) -> None:
        self._cuts: list[Cut] = []
        self._bounds: list[tuple[int, int]] = []
        self._array: np.ndarray | None = None

    def add(self, start: int, end: int, held: Cut) -> None:
        self._cuts.append(held)
        self._bounds.append((start, end))
        self._array = None

    def within(self, cut: Cut) -> list[Cut]:
        if self._array is None:
            self._array = np.array(self._bounds).reshape(-1, 2)
        starts, ends = self._array.T
        overlaps = np.minimum(ends, cut.start + cut.samples) - np.maximum(starts, cut.start)
        return [self._cuts[place] for place in np.flatnonzero(overlaps >= _LEAST_OVERLAP)]


class HeldOut:
    def __init__(self, cuts: Iterable[Cut], stored: Fingerprints | None = None) -> None:
        """`stored` has fingerprints of these cuts, and of those that will be compared with them."""
        self._cuts = list(cuts)
        self._stored = stored or {}
        fingerprints = prefetch(partial(fingerprint, stored=self._stored), self._cuts, Place().readers())
        self._index = landmarks.LandmarkIndex(fingerprints)
        self._by_file: dict[object, _Stretches] = defaultdict(_Stretches)
        for cut in self._cuts:
            for name in _names_of_file(cut):
                self._by_file[name].add(cut.start, cut.start + cut.samples, cut)

    def repeats(self, cuts: Callable[[], Iterable[Cut]]) -> Iterator[tuple[Cut, Cut]]:
        """Each of the cuts that has held-out audio, with each held-out cut whose audio it has.

        They are gone through twice, because a copy that one cut shows may reach a little into its neighbour.
        """
        copies: dict[tuple[str, int], _Stretches] = defaultdict(_Stretches)
        threads = Place().readers()
        for cut, found in prefetch(lambda cut: (cut, list(self._copies_in(cut))), cuts(), threads):
            for stretch in found:
                copies[cut.path, cut.channel].add(*stretch)
        for cut in cuts():
            repeated = self._in_same_file(cut)
            if (cut.path, cut.channel) in copies:
                repeated += copies[cut.path, cut.channel].within(cut)
            for held in dict.fromkeys(repeated):
                yield cut, held

    def _in_same_file(self, cut: Cut) -> list[Cut]:
        files = [self._by_file[name] for name in _names_of_file(cut) if name in self._by_file]
        return [
            held
            for held in chain.from_iterable(file.within(cut) for file in files)
            if ALL_CHANNELS in (cut.channel, held.channel) or cut.channel == held.channel
            if cut.path == held.path or _has_same_samples(cut.path, held)
        ]

    def _copies_in(self, cut: Cut) -> Iterator[tuple[int, int, Cut]]:
        """The start and the end of each in the cut's recording, and the held-out cut that it repeats."""
        known = set(self._in_same_file(cut))
        refuted: Counter[int] = Counter()
        for number, held_place, place in self._index.candidates(fingerprint(cut, self._stored)):
            held = self._cuts[number]
            if held in known or refuted[place // _REFUTED_WITHIN] == _MOST_REFUTED:
                continue
            if stretch := _shared_stretch(cut, place, held, held_place):
                known.add(held)
                yield *stretch, held
            else:
                refuted[place // _REFUTED_WITHIN] += 1


def _names_of_file(cut: Cut) -> list[object]:
    return [cut.path, (cut.checksum, cut.recording_samples)] if cut.checksum else [cut.path]


def _has_same_samples(path: str, held: Cut) -> bool:
    """For a file with its checksum, which may be so by chance. Where either is gone, the checksum decides."""
    samples = min(held.samples, 10 * SAMPLE_RATE)
    try:
        ours, theirs = (read_audio(each, held.start, samples, held.channel) for each in (path, held.path))
    except UnreadableAudio:
        return True
    return bool(np.linalg.norm(ours - theirs) <= 0.1 * np.linalg.norm(theirs))


def _shared_stretch(cut: Cut, place: int, held: Cut, held_place: int) -> tuple[int, int] | None:
    """In the recording of `cut`. Each is sought in the other's whole recording, as it may span two cuts."""
    held_start = cut.start + place - held_place
    with suppress(UnreadableAudio):
        if found := repeated_stretch(clip_of(held), held_place, recording_of(cut), held_start):
            return held_start + found[0], held_start + found[1]
        if found := repeated_stretch(
            clip_of(cut), place, recording_of(held), held.start + held_place - place
        ):
            return max(cut.start + found[0], held_start), min(cut.start + found[1], held_start + held.samples)
    return None


class Leak(NamedTuple):
    manifest: str  # Its name.
    cut: str
    held_out: str  # The id of the cut that it repeats.


def describe_leaks(leaks: Sequence[Leak]) -> str:
    manifests = some_of(list(dict.fromkeys(leak.manifest for leak in leaks)))
    cuts = {(leak.manifest, leak.cut): f"{leak.cut} (as {leak.held_out})" for leak in leaks}
    pairs = some_of(list(cuts.values()))
    return f"{len(cuts):,} cuts of {manifests} have audio that is held out for dev or test: {pairs}."


def held_out_manifests(folder: Path) -> list[Path]:
    return list(filter(is_held_out_manifest, sorted(folder.glob("[!.]*"))))


def is_held_out_manifest(path: Path) -> bool:
    """By the split in its name: CORPUS_cuts_SPLIT, or else the whole name, as in test_cuts."""
    is_manifest = "cuts" in path.name.lower() and path.name.endswith((".jsonl", ".jsonl.gz"))
    return is_manifest and is_held_out(split_named(name_parts(path)[1], expected=True))


def is_named_as_held_out(manifest: Path) -> bool:
    """As test-clean_cuts_train and x_cuts_train_dev are. `earful prepare` has asked about its own."""
    corpus, split = name_parts(manifest)
    in_doubt = split_named(split, expected=True) == AMBIGUOUS
    if not in_doubt and not (is_certain(corpus) and is_held_out(split_named(corpus))):
        return False
    return not is_prepared(manifest)


def record_training_manifests(exp_dir: Path, manifests: Iterable[Path], sources: Iterable[Path]) -> None:
    """So that a WER can be checked against them, whatever becomes of the originals.

    `sources` are the checkpoints that the run begins with or learns from.
    """
    records = {}
    for path in manifests:
        digest = file_digest(path)
        records[f"{digest}-{path.name}"] = path
        if (journal := path.with_name(f".{corpus_of(path)}.{JOURNAL}.jsonl")).exists():
            records[f".{digest}{journal.name}"] = journal
    for source in sources:
        inherited = _recorded(source)
        records |= {path.name: path for path in [*inherited, *journals_beside(inherited)]}
    (exp_dir / TRAINED_ON).mkdir(exist_ok=True)
    for name, path in records.items():
        if not (exp_dir / TRAINED_ON / name).exists():
            atomic.link(path, exp_dir / TRAINED_ON / name)


def count_trained_on(checkpoint: Path, manifest: Path) -> int | None:
    """The cuts of `manifest` whose audio a checkpoint was trained on. `None` away from its run's folder."""
    recorded = _recorded(checkpoint)
    if not recorded:
        return None
    return len({leak.held_out for leak in find_leaks(recorded, [manifest])})


def _recorded(checkpoint: Path) -> list[Path]:
    return sorted((checkpoint.parent / TRAINED_ON).glob("[!.]*")) if checkpoint.is_file() else []


def find_leaks(train: Sequence[Path], held_out: Sequence[Path]) -> list[Leak]:
    """Among manifests. For large ones the answer is kept, until one of them changes."""
    pairs = _not_compared(train, held_out)
    if not pairs:
        return []
    train, held_out = (list(dict.fromkeys(side)) for side in zip(*pairs, strict=True))
    return _leaks(train, held_out, None)


def copies_of(ids: Collection[str], manifests: Sequence[Path]) -> set[str]:
    """The other cuts of the manifests that repeat the audio of the cuts `ids`."""
    return {leak.cut for leak in _leaks(manifests, manifests, frozenset(ids))}


def _leaks(train: Sequence[Path], held_out: Sequence[Path], ids: frozenset[str] | None) -> list[Leak]:
    """`ids` are those of the held-out cuts, if the manifests have others too."""
    manifests = [*train, *held_out]
    totals = accumulate(cut.samples for cut in chain.from_iterable(map(read_manifest_cuts, manifests)))
    columns = columns_of_manifests(
        manifests,
        partial(_write_leaks, train, held_out, ids),
        "the held-out audio",
        f"leaks-{landmarks.VERSION}-{digest_of(sorted(ids)) if ids else len(train)}",
        is_slow=any(total > _QUICKLY_COMPARED for total in totals),
    )
    return [Leak(*leak) for leak in columns.value("leaks")["all"]]


def _write_leaks(
    train: Sequence[Path], manifests: Sequence[Path], ids: frozenset[str] | None, writer: Writer
) -> None:
    def training_cuts(manifest: Path) -> Iterator[Cut]:
        return (cut for cut in read_manifest_cuts(manifest) if ids is None or cut.id not in ids)

    stored = stored_fingerprints(dict.fromkeys([*train, *manifests]))
    cuts = chain.from_iterable(map(read_manifest_cuts, manifests))
    held_out = HeldOut((cut for cut in cuts if ids is None or cut.id in ids), stored)
    leaks = [
        Leak(manifest.name, cut.id, held.id)
        for manifest in train
        for cut, held in held_out.repeats(partial(training_cuts, manifest))
    ]
    writer.add("leaks", {"all": leaks})


def record_no_leaks(folder: Path, train: Sequence[Path], held_out: Sequence[Path]) -> None:
    """So that `find_leaks` need not compare these manifests of `folder` again, nor copies of them."""
    if _not_compared(train, held_out):
        digests = {"train": list(map(file_digest, train)), "held_out": list(map(file_digest, held_out))}
        append_line(folder / _COMPARED, {"version": landmarks.VERSION, **digests})


def _not_compared(train: Sequence[Path], held_out: Sequence[Path]) -> list[tuple[Path, Path]]:
    if not train or not held_out:
        return []
    digests = {path: file_digest(path) for path in (*train, *held_out)}
    compared: set[tuple[object, ...]] = set()
    for folder in {path.parent for path in digests}:
        for line in read_lines(folder / _COMPARED):
            if fits(line, version=int, train=list, held_out=list) and line["version"] == landmarks.VERSION:
                compared.update(product(map(str, line["train"]), map(str, line["held_out"])))
    return [pair for pair in product(train, held_out) if tuple(map(digests.get, pair)) not in compared]
