"""How well repeated audio is found, and what that costs: `python -m benchmarks.repeats LibriSpeech/...`.

The folders' utterances become one corpus without transcripts. Some are joined into programmes, in pairs that
share a stretch: one has it as FLAC, and the other as MP3, at another place and level.
Then the search alone is timed, on random fingerprints of which a tenth are one advertisement's.
"""

import argparse
import base64
import io
import json
import logging
import tempfile
import time
import tracemalloc
from collections.abc import Iterator
from contextlib import redirect_stdout
from itertools import groupby
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import soundfile

from earful.audio.reading import read_audio
from earful.batch import FRAME_HOP, SAMPLE_RATE
from earful.cli.main import main as earful
from earful.data.manifest import Cut, Transcribed, read_manifest_cuts
from earful.prepare.ledger import Ledger
from earful.prepare.repeat_search import RepeatSearch
from earful.prepare.repeats import REPEATS_TRAINING

_SHARED_SECONDS, _AROUND_SECONDS = (20, 20, 20, 30, 60), 11
_MP3 = {"compression_level": 0.85, "bitrate_mode": "CONSTANT"}  # 32 kbit/s
_MOST_TWICE = 0.25  # The share of a stretch that may be kept twice, if it is to count as found.
_CUT_SECONDS, _PEAKS_PER_SECOND, _PLACES_PER_SECOND = 12, 23, 12_375


class Planted(NamedTuple):
    names: list[str]  # Of the two programmes.
    starts: list[int]  # In each.
    samples: int


def write_corpus(corpus: Path, files: list[Path], pairs: int, spared: set[str]) -> list[Planted]:
    """The `spared` speakers are in no programme."""
    rng = np.random.default_rng(0)
    speakers = [list(own) for name, own in groupby(files, _speaker) if name not in spared]
    corpus.mkdir()

    def speech(seconds: float) -> np.ndarray:
        """Of the speaker who has the most left. It ends in the middle of an utterance."""
        samples, own = round(seconds * SAMPLE_RATE), max(speakers, key=len)
        parts: list[np.ndarray] = []
        while sum(map(len, parts)) < samples:
            files.remove(own[-1])
            parts.append(read_audio(str(own.pop())))
        return np.concatenate(parts)[:samples]

    planted = []
    for number in range(pairs):
        shared = speech(_SHARED_SECONDS[number % len(_SHARED_SECONDS)])
        names, starts = [f"programme-{number}.flac", f"rerun-{number}.mp3"], []
        for name, gain, options in zip(names, (1, 0.5), ({}, _MP3), strict=True):
            opening, ending = (speech(_AROUND_SECONDS + rng.uniform(0, 3)) for _ in range(2))
            audio = gain * np.concatenate([opening, shared, ending])
            soundfile.write(corpus / name, audio, SAMPLE_RATE, **options)
            # An MP3 may be delayed by its encoder.
            written = read_audio(str(corpus / name), 0, 2 * SAMPLE_RATE + 2000)
            starts.append(len(opening) + int(np.correlate(written, audio[: 2 * SAMPLE_RATE]).argmax()))
        planted.append(Planted(names, starts, len(shared)))
    for file in files:
        (corpus / file.name).symlink_to(file.resolve())
    return planted


def _speaker(file: Path) -> str:
    return file.name.partition("-")[0]


def find_repeats(folder: Path, files: list[Path], pairs: int, spared: set[str]) -> None:
    corpus, record = folder / "corpus", folder / "planted.json"
    if not record.exists():
        record.write_text(json.dumps(write_corpus(corpus, files, pairs, spared)))
    planted = [Planted(*each) for each in json.loads(record.read_text())]
    manifest = folder / "manifests/corpus_cuts_train.jsonl.gz"
    manifest.unlink(missing_ok=True)
    with redirect_stdout(io.StringIO()):
        earful(["prepare", str(corpus), "--manifest-dir", str(folder / "manifests")])
    ledger = Ledger.of(folder / "manifests", "corpus")
    names = [Path(path).name for path, reason in ledger.rejected if reason.startswith(REPEATS_TRAINING)]
    stretches = [each for each in ledger.left_out if each.reason == REPEATS_TRAINING]

    lost = np.zeros((len(planted), 2, max(pair.samples for pair in planted)), bool)
    places = {name: (n, side) for n, pair in enumerate(planted) for side, name in enumerate(pair.names)}
    distinct = 0
    for name, stretch in zip(names, stretches, strict=True):
        audio = read_audio(str(corpus / name))
        is_lost = np.zeros(len(audio), bool)
        is_lost[stretch.start : stretch.start + stretch.samples] = True
        if name in places:
            number, side = places[name]
            start, samples = planted[number].starts[side], planted[number].samples
            lost[number, side, :samples] |= is_lost[start : start + samples]
            is_lost[start : start + samples] = False
        distinct += (is_lost & _is_speech(audio)).sum()
    kept = np.zeros_like(lost)
    by_recording = {Path(name).stem: place for name, place in places.items()}
    hours = 0.0
    for cut in read_manifest_cuts(manifest):
        hours += cut.samples / SAMPLE_RATE / 3600
        if cut.recording in by_recording:
            number, side = by_recording[cut.recording]
            start = cut.start - planted[number].starts[side]
            kept[number, side, : planted[number].samples][max(0, start) : max(0, start + cut.samples)] = True

    seconds = np.array([pair.samples for pair in planted]) / SAMPLE_RATE
    twice = kept.all(1).sum(1) / SAMPLE_RATE / seconds
    for length in np.unique(seconds):
        own = twice[seconds == length]
        found = own[own < _MOST_TWICE]
        print(f"Stretches of {length:g} s: {len(found)} of {len(own)} found, {found.mean():.1%} kept twice.")
    neither = 0
    for pair, is_lost in zip(planted, np.asarray(lost.any(1) & ~kept.any(1)), strict=True):
        is_speech = _is_speech(read_audio(str(corpus / pair.names[0]), pair.starts[0], pair.samples))
        neither += (is_lost[: pair.samples] & is_speech).sum()
    print(f"Repeated speech that is kept in neither programme: {neither / SAMPLE_RATE:.2f} s.")
    print(f"Speech left out that is not repeated: {distinct / SAMPLE_RATE:.2f} s, of {hours:.1f} h.")
    print(f"Other files than programmes that lose audio: {len(set(names).difference(places))}.")


def _is_speech(audio: np.ndarray) -> np.ndarray:
    """For each sample, whether its frame is within 25 dB of the mean power."""
    power = np.pad(audio, (0, -len(audio) % FRAME_HOP)).reshape(-1, FRAME_HOP).var(1)
    return (power > power.mean() * 10**-2.5).repeat(FRAME_HOP)[: len(audio)]


def _random_fingerprints(count: int) -> Iterator[str]:
    rng = np.random.default_rng(0)
    mean_gap = _PLACES_PER_SECOND / _PEAKS_PER_SECOND
    for number in range(count):
        source = rng if number % 10 else np.random.default_rng(1)
        gaps = 1 + source.exponential(mean_gap, _CUT_SECONDS * _PEAKS_PER_SECOND)
        yield base64.b64encode(gaps.astype("<u2").tobytes()).decode()


def time_search(hours: float) -> None:
    count = round(hours * 3600 / _CUT_SECONDS)
    cut = Cut("", "", "", "", 0, 0, _CUT_SECONDS * SAMPLE_RATE, "", Transcribed.NO, "")
    cuts = [cut._replace(path=str(number)) for number in range(count)]
    fingerprints = list(_random_fingerprints(count))
    began = time.process_time()
    search = RepeatSearch(cuts, fingerprints)
    matched = len(search.matches(0))
    seconds = time.process_time() - began
    tracemalloc.start()  # It slows the work, so the index is built again.
    RepeatSearch(cuts, fingerprints)
    megabytes = tracemalloc.get_traced_memory()[1] / 2**20
    tracemalloc.stop()
    print(f"{hours:g} h: {seconds:.1f} s of CPU, an index of {megabytes:.1f} MB, {matched:,} cuts matched.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("speech", type=Path, nargs="*", help="folders of files named as in LibriSpeech")
    parser.add_argument("--pairs", type=int, default=60)
    parser.add_argument("--spare", nargs="*", default=[], help="speakers on whom thresholds were chosen")
    parser.add_argument("--hours", type=float, nargs="*", default=[10, 100])
    parser.add_argument("--keep", type=Path, help="a folder in which the corpus and its fingerprints stay")
    flags = parser.parse_args()
    files = [
        file for folder in flags.speech for file in folder.rglob("*") if file.suffix in (".flac", ".opus")
    ]
    files.sort(key=lambda file: file.name)
    as_if_large = patch("earful.prepare.repeat_search._DENSEST", 8)
    if files:
        with tempfile.TemporaryDirectory() as scratch:
            folder = flags.keep or Path(scratch)
            folder.mkdir(parents=True, exist_ok=True)
            find_repeats(folder, files, flags.pairs, set(flags.spare))
            print("With as few landmarks as a corpus of 800 h or more gets:")
            with as_if_large:
                find_repeats(folder, files, flags.pairs, set(flags.spare))
    logging.disable(logging.INFO)
    with as_if_large:
        for hours in flags.hours:
            time_search(hours)


if __name__ == "__main__":
    main()
