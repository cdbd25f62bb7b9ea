"""Finding held-out audio among training cuts, whatever its name, container, codec, rate or level.

A training cut leaks if it overlaps a held-out cut in the same file, or in a copy of that file. Recordings of
nearly the same length and sketch may be copies, and their waveforms then decide.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np

from earful.audio import sketch
from earful.audio.reading import ALL_CHANNELS, UnreadableAudio, read_audio
from earful.batch import FRAME_HOP, SAMPLE_RATE
from earful.data.columns import Writer
from earful.data.index import columns_of_manifests
from earful.data.manifest import Cut, name_parts, read_manifest_cuts
from earful.data.split_rule import AMBIGUOUS, is_certain, is_held_out, split_named
from earful.errors import some_of
from earful.io import atomic
from earful.io.identity import file_digest
from earful.runtime.prefetch import prefetch
from earful.runtime.world import Place

# In a run's folder: its training manifests, and those of the runs that it builds on.
TRAINED_ON = "trained-on"
_LEAST_OVERLAP = SAMPLE_RATE // 10  # Neighbouring segments often share a few frames.
_MOST_PADDING = 3 * SAMPLE_RATE // 10  # What a lossy codec may add to a recording.
_LEAST_LIKENESS = 0.955  # Of two sketches. Unrelated speech has about 0.8, and a lossy copy over 0.96.
_MOST_CANDIDATES = 4
_LEAST_CORRELATION = 0.8  # Of two waveforms.
_COMPARED, _READ_AT_ONCE = 10 * SAMPLE_RATE, 60 * SAMPLE_RATE


class _Recording(NamedTuple):
    path: str
    channel: int
    samples: int
    checksum: str  # Empty where the manifest does not tell, like `sketch`.
    sketch: str

    @classmethod
    def of(cls, cut: Cut) -> "_Recording":
        return cls(cut.path, cut.channel, cut.recording_samples, cut.checksum, cut.sketch)


class HeldOut:
    def __init__(self, cuts: Iterable[Cut]) -> None:
        self._cuts: dict[_Recording, list[Cut]] = defaultdict(list)
        for cut in cuts:
            self._cuts[_Recording.of(cut)].append(cut)
        self._recordings = sorted(self._cuts, key=lambda recording: recording.samples)
        self._lengths = np.array([recording.samples for recording in self._recordings])
        directions = prefetch(_direction_of, self._recordings, Place().readers())
        self._directions = np.array(list(directions)).reshape(-1, sketch.SIZE)
        self._bounds = {
            recording: np.array([(cut.start, cut.start + cut.samples) for cut in own])
            for recording, own in self._cuts.items()
        }
        self._by_path: dict[str, list[_Recording]] = defaultdict(list)
        self._by_checksum: dict[tuple[str, int], list[_Recording]] = defaultdict(list)
        for recording in self._recordings:
            self._by_path[recording.path].append(recording)
            if recording.checksum:
                self._by_checksum[recording.checksum, recording.samples].append(recording)
        self._candidates = lru_cache(maxsize=1024)(self._possible_copies)  # A recording has many cuts.

    def repeated_by(self, cut: Cut) -> Cut | None:
        """A held-out cut whose audio this one has, wholly or in part."""
        for recording in self._by_path.get(cut.path, ()):
            if ALL_CHANNELS in (cut.channel, recording.channel) or cut.channel == recording.channel:
                for held in self._overlapping(cut, recording):
                    return held
        for recording in self._candidates(_Recording.of(cut)):
            for held in self._overlapping(cut, recording):
                if _sound_alike(cut, held):
                    return held
        return None

    def _overlapping(self, cut: Cut, recording: _Recording) -> Iterator[Cut]:
        starts, ends = self._bounds[recording].T
        overlaps = np.minimum(ends, cut.start + cut.samples) - np.maximum(starts, cut.start)
        return (self._cuts[recording][place] for place in np.flatnonzero(overlaps >= _LEAST_OVERLAP))

    def _possible_copies(self, recording: _Recording) -> list[_Recording]:
        found = list(self._by_checksum.get((recording.checksum, recording.samples), ()))
        limits = recording.samples - _MOST_PADDING, recording.samples + _MOST_PADDING
        first, end = self._lengths.searchsorted(limits)
        if first < end:
            likeness = self._directions[first:end] @ _direction_of(recording)
            alike = np.flatnonzero(likeness >= _LEAST_LIKENESS)
            nearest = alike[np.argsort(-likeness[alike])][:_MOST_CANDIDATES]
            found += [self._recordings[first + place] for place in nearest]
        return [other for other in dict.fromkeys(found) if other.path != recording.path]


def _direction_of(recording: _Recording) -> np.ndarray:
    """The audio is read if its manifest has no sketch. Whoever needs an unreadable file will report it."""
    if recording.sketch:
        return sketch.direction(recording.sketch)
    variances, length = [np.zeros(0)], recording.samples // FRAME_HOP * FRAME_HOP
    with suppress(UnreadableAudio):
        for start in range(0, length, _READ_AT_ONCE):
            audio = read_audio(recording.path, start, min(_READ_AT_ONCE, length - start), recording.channel)
            variances.append(audio.reshape(-1, FRAME_HOP).var(1))
    return sketch.direction(sketch.sketch_of(np.concatenate(variances), FRAME_HOP / SAMPLE_RATE))


def _sound_alike(cut: Cut, held: Cut) -> bool:
    """Whether their waveforms correlate in the middle of the time that they share, at some small delay."""
    start, end = max(cut.start, held.start), min(cut.start + cut.samples, held.start + held.samples)
    spare = max(0, end - start - _COMPARED) // 2
    start, end = start + spare, end - spare
    wider = max(0, start - _MOST_PADDING), min(cut.recording_samples, end + _MOST_PADDING)
    try:
        sought = read_audio(held.path, start, end - start, held.channel)
        around = read_audio(cut.path, wider[0], wider[1] - wider[0], cut.channel)
    except UnreadableAudio:
        return bool(cut.checksum) and (cut.checksum, cut.channel) == (held.checksum, held.channel)
    padding = _MOST_PADDING - (start - wider[0]), _MOST_PADDING - (wider[1] - end)
    return _best_correlation(sought, np.pad(around, padding)) >= _LEAST_CORRELATION


def _best_correlation(sought: np.ndarray, around: np.ndarray) -> float:
    """Over all stretches of `around` that are as long as `sought`."""
    sought, around = (signal.astype(np.float64) - signal.mean() for signal in (sought, around))
    size, stretches = 1 << len(around).bit_length(), len(around) - len(sought) + 1
    products = np.fft.irfft(np.fft.rfft(around, size) * np.fft.rfft(sought, size).conj())[:stretches]
    running = np.concatenate([[0], np.cumsum(around**2)])
    energies = running[len(sought) :] - running[:stretches]
    return float(np.max(np.abs(products) / np.sqrt(energies * (sought @ sought) + 1e-12)))


class Leak(NamedTuple):
    manifest: str  # Its name.
    cut: str
    held_out: str  # The id of the cut that it repeats.


def describe_leaks(leaks: Sequence[Leak]) -> str:
    manifests = some_of(list(dict.fromkeys(leak.manifest for leak in leaks)))
    pairs = some_of([f"{leak.cut} (as {leak.held_out})" for leak in leaks])
    return f"{len(leaks):,} cuts of {manifests} have audio that is held out for dev or test: {pairs}."


def held_out_manifests(folder: Path) -> list[Path]:
    """By the split in each name: CORPUS_cuts_SPLIT, or else the whole name, as in test_cuts."""
    found = []
    for path in sorted(folder.glob("[!.]*")):
        _, split = name_parts(path)
        is_manifest = "cuts" in path.name.lower() and path.name.endswith((".jsonl", ".jsonl.gz"))
        if is_manifest and is_held_out(split_named(split, expected=True)):
            found.append(path)
    return found


def is_named_as_held_out(manifest: Path) -> bool:
    """As test-clean_cuts_train and x_cuts_train_dev are. `earful prepare` has asked about its own."""
    corpus, split = name_parts(manifest)
    in_doubt = split_named(split, expected=True) == AMBIGUOUS
    if not in_doubt and not (is_certain(corpus) and is_held_out(split_named(corpus))):
        return False
    first = next(read_manifest_cuts(manifest), None)
    return first is not None and not first.sketch


def record_training_manifests(exp_dir: Path, manifests: Iterable[Path], source: Path | None) -> None:
    """So that a WER can be checked against them, whatever becomes of the originals.

    `source` is the checkpoint that the run begins with.
    """
    records = {f"{file_digest(path)}-{path.name}": path for path in manifests}
    if source:
        records |= {path.name: path for path in _recorded(source)}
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
    if not train or not held_out:
        return []
    fill = partial(_write_leaks, train, held_out)
    columns = columns_of_manifests([*train, *held_out], fill, "the held-out audio", f"leaks-{len(train)}")
    return [Leak(*leak) for leak in columns.value("leaks")["all"]]


def _write_leaks(train: Sequence[Path], manifests: Sequence[Path], writer: Writer) -> None:
    held_out, leaks = HeldOut(chain.from_iterable(map(read_manifest_cuts, manifests))), []

    def check(cut: Cut) -> tuple[Cut, Cut | None]:
        return cut, held_out.repeated_by(cut)

    for manifest in train:
        first = next(read_manifest_cuts(manifest), None)
        threads = 0 if first is None or first.sketch else Place().readers()  # Only reading gains from them.
        for cut, held in prefetch(check, read_manifest_cuts(manifest), threads):
            if held:
                leaks.append(Leak(manifest.name, cut.id, held.id))
    writer.add("leaks", {"all": leaks})
